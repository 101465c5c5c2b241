# The tree is finished: rpm must not strip it, compile it or rewrite its first lines.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _buildhost localhost

Name: consul-reconciler
Version: %{package_version}
Release: %{package_release}
Summary: Removes Nomad services from Consul once they are proven gone
License: MIT, and those in /opt/consul-reconciler/licenses
# Other packages must not be offered this one's Python or OpenSSL.
AutoReqProv: no
Requires: libc.so.6(GLIBC_%{package_glibc})(64bit), libgcc_s.so.1()(64bit), libstdc++.so.6()(64bit), grep

%description
It brings its own Python. Run `consul-reconciler setup` after installing it.

%install
cp -al %{tree}/. %{buildroot}

# `posttrans`, because the old release's files are still there during `post`.
%pre -f %{_sourcedir}/preinst
%posttrans -f %{_sourcedir}/postinst
%preun -f %{_sourcedir}/prerm
%files
%defattr(-,root,root,-)
/opt/consul-reconciler
/usr/bin/consul-reconciler
