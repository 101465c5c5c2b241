import pytest

from reconciler.core.errors import ConfigError
from reconciler.declared.node import host_node
from reconciler.declared.translate import translate

JOB = """job "edge" {
  group "lb" {
    task "haproxy" {
      driver = "systemd"
      config { unit = "haproxy.service" }
      template {
        data        = "hello"
        destination = "%s"
      }
    }
  }
}
"""


def test_a_template_may_not_overwrite_its_job_file(tmp_path):
    file = tmp_path / "edge.hcl"
    with pytest.raises(ConfigError, match=r"edge\.hcl:8: the template would overwrite this job file"):
        translate(JOB % file, file, host_node())
