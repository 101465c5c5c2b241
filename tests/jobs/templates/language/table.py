"""Templates whose output must equal that of Nomad's own consul-template, and the data that they read."""

import json

YAML_SCALARS = """[y, N, yes, Off, ON, tRue, ~, Null, "", 0, -0, +12, 017, 0o17, 08, 0x1F, -0b11, 1_000, _1,
1.50, .5, 1., 1e3, 1.2e+7, 1e999, .inf, -.INF, .NaN, 12:30, 2024-02-29, 1.2.3, 9223372036854775808,
18446744073709551616, '1', "true", !!str 1, !!int "2", !!float 3, !!binary aGk=, !own 4, "caf\\u00e9"]"""
YAML_STRUCTURE = """\ufeff# A comment
base: &base {size: 1, name: a}\r
other: &other {size: 2, zone: b}
merged:
  zone: replaced
  <<: [*base, *other]
  name: own
twice: 1
twice: 2
empty:
kept: |+
  one

folded: >
  two
  words
list:
- [1, {a: b}]
- *base
---
second: document
"""
_LONG = "some words " * 20
TEXTS = [
    *("", " ", "a b", " a", "a: b", "a #b", "- a", "-a", "*a", "it's", '"q"', "a\tb", "\x00\x7f", "---", "<<", "="),
    *("y", "No", "null", "~", "1", "08", "1_0", "0x1F", "1e3", ".5", "1.2.3", "12:30", "12:70", "10.0.0.1:80"),
    *("2024-02-29", "2023-02-29", "2024-1-2T3:04:05Z", "2024-01-02 03:04:05", "2024-01-02T03:04:05"),
    *("gr\u00fc\u00dfe", "\U0001f680", "a\u2028b", "\u00a0", "a\nb", "a\n", " a\nb", "a \nb", "a\r\nb", "\n"),
    *(_LONG.strip(), _LONG, f"{_LONG}\t{_LONG}", "x" * 200, "a\n\n"),
]
MAP_KEYS = ["b", "B", "a10", "a9", "a09", "a100", "a19", "a", "a_", "a-1", "10", "9", "", "on", "k" * 129, "a\nb"]
TOML = {
    "title": 'a "b"\n\t\x01\x7f\u00e9\\',
    "a key": [1, 2.5, 12000000, 1e21, 1e-7, "x", [True], {"b": {"c": 1}, "z": 2}],
    "none": None,
    "empty": [],
    "": {},
    "db": {"port": 1, "a.b": {"c": {"d": False}}, "replicas": [{"n": 1}], "z": "last"},
    "servers": [{"name": "a", "tls": {"on": True}}, {}, {"name": "b"}],
}

KEYS = {
    "app/name": b"shop",
    "app/port": b"8080",
    "app/empty": b"",
    "app/ratio": b"0.25",
    "app/enabled": b"true",
    "app/padded": b"  two words \n",
    "app/db/host": b"db.internal",
    "app/db/port": b"5432",
    "app/db/": b"",
    "apple": b"shares a prefix",
    "odd/with space": b"spaced",
    "odd/a%2Fb#c": b"escaped",
    "odd/gr\u00fc\u00dfe": "Gr\u00fc\u00dfe \u2603".encode(),
    "odd/binary": b"\xff\x00\xfe raw",
    "odd/lines": b"one\n\ntwo\r\nthree\n",
    "pointer": b"app/db/host",
    "json": b'{"name":"a<b>&c","port":8080,"big":12000000,"tiny":1e-7,"huge":1e21,"on":true,"none":null,'
    b'"list":[1,2.5,"x"],"nested":{"z":1,"a":{},"e":[]}}',
    "yaml/scalars": YAML_SCALARS.encode(),
    "yaml/structure": YAML_STRUCTURE.encode(),
    "yaml/texts": json.dumps(TEXTS).encode(),
    "yaml/keys": json.dumps(dict.fromkeys(MAP_KEYS, 1)).encode(),
    "toml": json.dumps(TOML).encode(),
    "routes/api": b'{"path":"/api","weight":3}',
    "routes/web": b'{"path":"/","weight":1}',
}
VARIABLES = {
    "shop/db": {"user": "admin", "password": 'p"w<1>', "dotted.key": "d"},
    "shop/cache": {"size": "64"},
    "unprintable": {"a": "\u00a0\u00e9\n"},
}


def _instance(node, number, name, status, **fields):
    service = {"ID": f"{name}-{number}", "Service": name, "Port": 9000 + number, **fields}
    check_id = f"_service_maintenance:{service['ID']}" if status == "maintenance" else f"check-{service['ID']}"
    check = {"CheckID": check_id, "Name": "probe", "ServiceID": service["ID"], "Output": "seen", "Notes": "note"}
    return {
        "Node": node,
        "Address": {"alpha": "192.0.2.1", "beta": "192.0.2.2"}[node],
        "NodeMeta": {"rack": node[0]},
        "TaggedAddresses": {"wan": "198.51.100.1"} if node == "alpha" else None,
        "Service": service,
        "Checks": [check | {"Status": status.replace("maintenance", "critical")}] if status else [],
    }


CATALOG = [
    _instance("beta", 1, "web", "passing", Tags=["v2", "edge"], Meta={"zone": "b", "weight": "20"}),
    _instance("alpha", 3, "web", "passing", Tags=["v1.2", "Blue"], Address="192.0.2.33", Meta={"zone": "a/1"}),
    _instance("alpha", 2, "web", None, Weights={"Passing": 7, "Warning": 2}),
    _instance("beta", 4, "web", "warning", Tags=["v2"]),
    _instance("alpha", 5, "web", "critical", Tags=["v2"]),
    _instance("beta", 6, "web", "maintenance"),
    _instance("alpha", 7, "db", "passing", TaggedAddresses={"lan": {"Address": "192.0.2.7", "Port": 70}}),
    _instance("beta", 8, "db-proxy", "passing", Kind="connect-proxy", Proxy={"DestinationServiceName": "db"}),
    _instance("alpha", 9, "mesh", "passing", Connect={"Native": True}),
    _instance("alpha", 10, "probed", None)
    | {
        "Checks": [
            {
                "CheckID": "http",
                "Name": "http",
                "ServiceID": "probed-10",
                "Status": "passing",
                "Definition": {"HTTP": "http://192.0.2.1/", "Header": {"A": ["b"]}, "Interval": "90s"},
            }
        ]
    },
]

_ID = "{{ .ID }} {{ end }}"
TABLE = {
    # Go's own language
    "text": "plain text\n  kept as it is \u2603\n",
    "trim-markers": "a  {{- 1 -}}  \n b {{ 2 -}}\n{{- /* gone */ -}}\n c",
    "crlf": "a\r\n{{ if true -}}\r\nb\r\n{{ end }}\r\n",
    "literals": "{{ 0x1F }} {{ 1_000 }} {{ 1.50 }} {{ 1e6 }} {{ 'a' }} {{ `r\\n` }} {{ \"\\u00e9\\t\" }} {{ true }}",
    "if-else": '{{ if eq 1 2 }}a{{ else if and (lt 1 2) (ge 2 2) }}b{{ else }}c{{ end }}{{ if "" }}d{{ end }}',
    "with-else": '{{ with "" }}a{{ else }}b{{ end }}{{ with $x := "v" }}{{ . }}{{ $x }}{{ end }}',
    "range-else": '{{ range service "nothing" }}a{{ else }}none{{ end }}',
    "break-continue": "{{ range loop 9 }}{{ if eq . 1 }}{{ continue }}{{ end }}{{ if gt . 3 }}{{ break }}{{ end }}"
    "{{ . }}{{ end }}",
    "variables": '{{ $n := 0 }}{{ range service "web" }}{{ $n = add $n .Port }}{{ $n := 1 }}{{ end }}{{ $n }}',
    "shadowing": '{{ $s := "a" }}{{ range loop 3 }}{{ $s := printf "%s%d" $s . }}{{ $s }} {{ end }}{{ $s }}',
    "continue-in-with": '{{ with "a" }}{{ with "b" }}{{ range loop 2 }}{{ with "c" }}{{ continue }}{{ end }}{{ end }}'
    "{{ . }}{{ end }}{{ . }}{{ end }}",
    "break-in-if": "{{ $x := 1 }}{{ range $x := loop 5 7 }}{{ if $y := 2 }}{{ break }}{{ end }}{{ end }}{{ $x }}",
    "range-changed-map": '{{ $m := sprig_dict "a" 1 "b" 2 }}{{ range $m }}'
    '{{ $_ := sprig_set $m "b" 5 }}{{ . }}{{ end }}',
    "printf-mistakes": '{{ printf "%05d|%-4s|%5%|%s" 2.5 1 }}',
    "range-number": "{{ range 3 }}{{ . }}{{ else }}none{{ end }} {{ with 0 }}a{{ else with 1 }}b{{ end }}",
    "define": '{{ define "row" }}<{{ . }}>{{ end }}{{ template "row" 1 }}{{ block "b" "x" }}[{{ . }}]{{ end }}',
    "executeTemplate": '{{ define "t" }}{{ key . }}!{{ end }}{{ executeTemplate "t" "app/name" | toUpper }}',
    "and-or-not": '{{ or "" 0 "x" }} {{ and 1 "" 2 }}|{{ not "" }} {{ eq 2 1 2 }} {{ ne "a" "b" }}',
    "indexing": '{{ len "gr\u00fc" }} {{ index "abc" 1 }} {{ slice "abcdef" 1 3 }} {{ slice (split "," "a,b") 1 }}',
    "printf": '{{ printf "%-5s|%05d|%6.2f|%q|%x|%t|%v|%%" "a" 42 3.14159 "q\\"" 255 true 1.0 }}',
    "printf-list": '{{ $l := split "," "a,b" }}{{ printf "%s %q %v %3s" $l $l $l $l }}',
    "printf-map": '{{ $m := parseJSON `{"b":["x",null],"a":"y"}` }}{{ printf "%s %q %v" $m $m $m }}',
    "print": '{{ print 1 2 "a" "b" 3 }}{{ println "x" 1 }}',
    "escapers": '{{ html "<a href=\'x\'>&" }} {{ js "a\'b<" }} {{ urlquery "a b&c/d" }}',
    "no-dot": "{{ . }} {{ .Missing }}",
    "byte-escapes": '{{ "caf\\xc3\\xa9" }} {{ "\\303\\251\\101" | toUpper }} '
    '{{ len "\\xff\\u00ff" }} {{ "\\xff\\\\xff" }} '
    "{{ '\\xe9' }} {{ `\\xe9` }} {{ slice \"\\xffgr\u00fc\" 0 4 }}",
    "hex-numbers": "{{ 0xFFFFFE }} {{ add 1 -0xe }} {{ 0x1p4 }}",
    "field-of-nothing": '{{ .Labels.team }} {{ $j := parseJSON "{}" }}{{ $v := $j.no }}{{ $v.a.b }} {{ ($j.no).a }} '
    "{{ if .A.B }}y{{ else }}n{{ end }}{{ range .A.B }}x{{ end }} {{ $.A.B | toJSON }} {{ . | toJSON }}",
    "print-nothing": '{{ print .No }} {{ println .No 1 }}{{ printf "%v %s" .No .No }} '
    '{{ html .No }} {{ or .No.No "d" }}',
    "printf-flags": '{{ printf "%08.2f|%+06.1f|%.2v|%.2v|%05v|%+v|%#x" -2.5 2.5 "abc" 3.14159 -42 1 255 }}',
    "printf-prefixes": '{{ printf "%#o|%#o|%#04o|%#08x|%+06x|%U|%x|%#f" 420 0 8 255 9 233 2.5 2.5 }}',
    "printf-go-source": '{{ printf "%#v %#v %#v" "a" (parseUint "9") (parseJSON `{"b":[1,"x",null],"a":{}}`) }}',
    "types-of-json": '{{ range parseJSON `[[], {}, "a"]` }}{{ sprig_typeOf . }} {{ sprig_typeIs "[]interface {}" . }}'
    "{{ end }}",
    "printf-types": '{{ printf "%T %T %T %T %T %s" 1 (add 1 2) (parseUint "1") 1.5 "a" (sprig_add 1 2) }} '
    '{{ range loop 1 }}{{ printf "%T" . }}{{ end }} {{ range ls "app/db" }}{{ printf "%T" .Flags }}{{ end }}',
    "print-record": '{{ range services }}{{ . }} {{ print . }} {{ printf "%v" . }} {{ sprig_toString . }}'
    '{{ end }} {{ nomadVarList "shop" }} {{ with nomadVar "shop/db" }}{{ .Tuples }} {{ . }} {{ print . }}{{ end }}',
    "js-unprintable": '{{ js "\\u00e9\\u00a0\\u200b\\xff" }}',
    "eq-nil": '{{ eq (scratch.MapValues "no") nil }} {{ eq (sprig_list) nil }} {{ eq (node "nowhere").Node nil }}',
    # env and file
    "env-identity": '{{ env "NOMAD_JOB_NAME" }} {{ env "NOMAD_GROUP_NAME" }} {{ env "NOMAD_TASK_NAME" }} '
    '{{ env "NOMAD_ALLOC_ID" }} {{ env "NOMAD_ALLOC_NAME" }} {{ env "NOMAD_ALLOC_INDEX" }} {{ env "NOMAD_DC" }} '
    '{{ env "NOMAD_REGION" }} {{ env "NOMAD_NAMESPACE" }} {{ env "NOMAD_MEMORY_LIMIT" }}',
    "env-ports": '{{ env "NOMAD_PORT_http" }} {{ env "NOMAD_ADDR_http" }} {{ env "NOMAD_IP_http" }} '
    '{{ env "NOMAD_HOST_PORT_admin_ui" }}',
    "env-meta": '{{ env "NOMAD_META_tier" }} {{ env "NOMAD_META_TIER" }} {{ env "GREETING" }}',
    "env-node": '{{ env "node.unique.name" }} {{ env "attr.kernel.name" }} {{ env "node.datacenter" }}',
    "env-unset": '[{{ env "NOMAD_META_no" }}] {{ envOrDefault "NOMAD_META_no" "d" }} {{ mustEnv "NOMAD_TASK_NAME" }}',
    "file": '{{ file (env "INCLUDED") }}|{{ file (env "INCLUDED") | trimSpace | len }}',
    # Keys
    "key": '{{ key "app/name" }}:{{ key "/app/port" }}:{{ key "app/empty" }}:{{ key "" }}',
    "key-datacenter": '{{ key "app/name@dc1" }}',
    "key-odd-names": '{{ key "odd/with space" }} {{ key "odd/a%2Fb#c" }} {{ key "odd/gr\u00fc\u00dfe" }}',
    "key-binary": '{{ key "odd/binary" }} {{ key "odd/binary" | len }} {{ key "odd/binary" | base64Encode }} '
    '{{ key "odd/binary" | toJSON }}',
    "key-of-key": '{{ key (key "pointer") }}',
    "keyExists": '{{ keyExists "app/name" }} {{ keyExists "app/empty" }} {{ keyExists "app" }} {{ keyExists "" }}',
    "key-if-exists": '{{ if keyExists "no" }}{{ key "no" }}{{ else }}absent{{ end }}',
    "keyOrDefault": '{{ keyOrDefault "app/port" "1" }} {{ keyOrDefault "no" "2" }} {{ keyOrDefault "app/empty" "3" }}',
    "ls": '{{ range ls "app" }}{{ .Key }}={{ .Value }}({{ .Path }});{{ end }}',
    "ls-slash": '{{ range ls "app/db/" }}{{ .Key }} {{ .Flags }} {{ .ModifyIndex }};{{ end }}{{ ls "no" }}',
    "tree": '{{ range tree "app/" }}{{ .Key }}={{ .Value }};{{ end }}',
    "tree-json": '{{ tree "routes" | toJSON }}',
    "safe": '{{ len (safeLs "app/db") }} {{ len (safeTree "app/") }}',
    "explode": '{{ with tree "app/" | explode }}{{ .db.host }} {{ .missing }} {{ toJSON . }}{{ end }}',
    "byKey": '{{ range $k, $v := tree "app/" | byKey }}{{ $k }}:{{ range $v }}{{ .Key }} {{ end }}{{ end }}',
    # Consul's catalog
    "service": '{{ range service "web" }}server {{ .Node }}-{{ .ID }} {{ .Address }}:{{ .Port }}\n{{ end }}',
    "service-fields": '{{ range service "web" }}{{ .Name }} {{ .NodeAddress }} {{ .Status }} {{ .Tags }} '
    "{{ .NodeMeta }} {{ .NodeTaggedAddresses }} {{ .Weights }} {{ .Weights.Passing }} [{{ .NodeID }}]\n{{ end }}",
    "service-meta": '{{ range service "web" }}[{{ .ServiceMeta.zone }}|{{ index .ServiceMeta "weight" }}|'
    '{{ or .ServiceMeta.no "d" }}|{{ if .ServiceMeta }}y{{ end }}|{{ toJSON .ServiceMeta }}]{{ end }}',
    "service-checks": '{{ range service "web|any" }}{{ range .Checks }}{{ .CheckID }} {{ .Status }} {{ .Output }} '
    "{{ .Notes }} {{ .ServiceName }} {{ .ServiceTags }};{{ end }}{{ end }}",
    "service-json": '{{ range service "web" }}{{ if not .Checks }}{{ toJSONPretty . }}{{ end }}{{ end }}',
    "service-checks-json": '{{ service "web|any" | toJSON }} {{ service "probed" | toJSON }}',
    "service-tagged-addresses": '{{ range service "db" }}{{ .ServiceTaggedAddresses.lan.Address }} '
    '{{ (index .ServiceTaggedAddresses "no").Port }}{{ end }}',
    "service-tag": '{{ range service "v2.web" }}' + _ID,
    "service-dotted-tag": '{{ range service "v1.2.web" }}' + _ID,
    "service-tag-case": '{{ range service "blue.web" }}' + _ID,
    "service-any": '{{ range service "web|any" }}{{ .ID }}={{ .Status }} {{ end }}',
    "service-statuses": '{{ range service "web|passing,warning" }}' + _ID,
    "service-second-argument": '{{ range service "web" "critical,maintenance" }}' + _ID,
    "service-everything": '{{ range service "v2.web@dc1|any" }}' + _ID,
    "service-near": '{{ range service "web~_agent" }}' + _ID,
    "service-index": '{{ with service "web" }}{{ (index . 0).Port }} {{ len . }}{{ end }}',
    "service-commas": '{{ range $i, $s := service "web" }}{{ if $i }},{{ end }}{{ $s.Address }}{{ end }}',
    "services": '{{ range services }}{{ .Name }}:{{ .Tags | join "," }} {{ end }}{{ len (services "@dc1") }}',
    "services-then-service": '{{ range services }}{{ if in .Tags "v2" }}{{ range service .Name }}'
    + _ID
    + "{{end}}{{end}}",
    "connect": '{{ range connect "db" }}{{ .Name }} {{ .Port }}{{ end }} {{ range connect "mesh" }}' + _ID,
    "node": '{{ with node "alpha" }}{{ .Node.Address }} {{ .Node.Meta.rack }}{{ range .Services }} {{ .ID }}'
    "{{ .Tags }}{{ end }}{{ end }}",
    "node-json": '{{ node "beta@dc1" | toJSON }}',
    "node-local": "{{ with node }}{{ .Node.Node }} {{ .Node.Datacenter }}{{ end }}",
    "node-missing": '{{ with node "nowhere" }}{{ if .Node }}yes{{ else }}no{{ end }} {{ len .Services }}{{ end }}',
    "node-missing-json": '{{ node "nowhere" | toJSON }} {{ print (node "nowhere").Node }}',
    "nodes": "{{ range nodes }}{{ .Node }} {{ .Address }} {{ .TaggedAddresses.wan }} {{ .ID }};{{ end }}",
    "datacenters": "{{ range datacenters }}{{ . }}{{ end }}",
    "byTag": '{{ range $tag, $all := service "web|any" | byTag }}{{ $tag }}:{{ len $all }} {{ end }}',
    "trim": '{{ trim "xy" "xyaxy" }}',
    "byPort": '{{ range $p, $all := service "web" | byPort }}{{ $p }}:{{ len $all }} {{ end }}',
    "byMeta": '{{ range $k, $all := service "web" | byMeta "zone,weight|int" }}{{ $k }}:{{ len $all }} {{ end }}',
    # Nomad's registry and variables
    "nomadService": '{{ range nomadService "api" }}{{ .Address }}:{{ .Port }} {{ .AllocID }} {{ .Tags }}\n{{ end }}',
    "nomadService-json": '{{ nomadService "api" | toJSON }}',
    "nomadService-tag": '{{ len (nomadService "rest.api") }} {{ len (nomadService "no.api@global") }}',
    "nomadService-choose": '{{ range nomadService 1 (env "NOMAD_ALLOC_ID") "api" }}' + _ID,
    "nomadService-missing": '{{ range nomadService "nothing" }}x{{ else }}none{{ end }}',
    "nomadServices": "{{ range nomadServices }}{{ .Name }}{{ .Tags }} {{ len (nomadService .Name) }} {{ end }}",
    "nomadVar": '{{ with nomadVar "shop/db" }}{{ .user }} {{ .password.Value }} {{ index . "dotted.key" }}[{{ .no }}]'
    '{{ printf "%s %q" .user .password }} {{ .user.Value | toUpper }}{{ end }}',
    "nomadVar-range": '{{ with nomadVar "shop/db@default" }}{{ range $k, $v := . }}{{ $k }}={{ $v }};{{end}}{{end}}',
    "nomadVar-methods": '{{ with nomadVar "shop/db" }}{{ .Keys }} {{ .Values }}{{ range .Tuples }} {{ .K }}:{{ .V }}'
    "{{ end }} {{ .Metadata.Path }} {{ .Parent.Namespace }} {{ toJSON . }}{{ end }}",
    "nomadVar-time": '{{ with nomadVar "shop/db" }}{{ with .Metadata.CreateTime }}{{ . }} {{ .Time.UTC }} '
    '{{ printf "%T" .Time.Unix }} {{ toJSON . }}{{ end }}{{ end }}',
    "nomadVar-json": '{{ nomadVar "unprintable" | toJSON }}',
    "nomadVarExists": '{{ nomadVarExists "shop/db" }} {{ nomadVarExists "shop/no" }}',
    "nomadVarList": '{{ range nomadVarList "shop" }}{{ . }} {{ .Namespace }} {{ nomadVarExists .Path }};{{ end }}',
    # Helpers
    "case": '{{ key "odd/gr\u00fc\u00dfe" | toUpper }} {{ toLower "\u00c0B" }} {{ toTitle "it\'s a mIx-up x_y 2nd" }}',
    "trimming": '[{{ key "app/padded" | trimSpace }}] {{ "v1.v" | trimPrefix "v" | trimSuffix ".v" }}',
    "split-join": '{{ key "app/padded" | split " " | join "+" }} {{ split "," "" | len }} {{ split "" "ab" }}',
    "splitToMap": '{{ $m := "a:1,b:2:3,c" | splitToMap "," ":" }}{{ $m }} [{{ $m.no }}]',
    "replaceAll": '{{ "a.b.c" | replaceAll "." "_" }} {{ "ab" | replaceAll "" "-" }}',
    "indent": '{{ key "odd/lines" | indent 4 }}',
    "regexMatch": '{{ "web-1" | regexMatch "^[a-z]+-\\\\d$" }} {{ "a\\n" | regexMatch "a$" }} '
    '{{ regexMatch "(?i)[[:alpha:]]B" "ab" }}',
    "regexReplaceAll": '{{ "host:80" | regexReplaceAll "(\\\\w+):(?P<p>\\\\d+)" "${p}@$1 $1x $$" }} '
    '{{ regexReplaceAll "x*" "-" "abxc" }}',
    "parse": '{{ key "app/port" | parseInt | add 1 }} {{ key "app/ratio" | parseFloat }} {{ parseUint "7" }} '
    '{{ key "app/enabled" | parseBool }} {{ parseInt "" }} {{ parseBool "" }}',
    "arithmetic": "{{ 7 | subtract 2 }} {{ 7 | multiply 3 }} {{ -7 | divide 2 }} {{ -7 | modulo 3 }} "
    "{{ 7 | divide 2.0 }} {{ minimum 1 2.5 }} {{ maximum 1 2.5 }} {{ add 0.1 0.2 }} {{ add 1 9223372036854775807 }}",
    "loop": '{{ range $i := loop 2 5 }}{{ $i }}{{ end }}{{ range loop "2" }}x{{ end }}{{ range loop 0 }}y{{ end }}',
    "loop-once": "{{ $l := loop 2 }}{{ range $l }}a{{ end }}{{ range $l }}b{{ end }}{{ if loop 0 }}c{{ end }}",
    "unsigned": '{{ $u := parseUint "2" }}{{ subtract $u (parseUint "1") }} {{ subtract $u 1 }} '
    '{{ parseUint "18446744073709551615" | divide 2 }} {{ in (sprig_list 2) $u }} {{ eq $u 2 }} '
    '{{ minimum 3 $u | printf "%T" }}',
    "nil-lists": '{{ scratch.MapValues "no" | toJSON }} {{ (service "web" | byTag).no | toJSON }} '
    '{{ sprig_rest sprig_list | toJSON }} {{ sprig_regexFindAll "z" "a" -1 }}',
    "contains": '{{ $t := split "," "a,b" }}{{ $t | contains "a" }} {{ in $t "c" }} {{ in "abc" "bc" }} {{ in $t 1 }}',
    "contains-many": '{{ $t := split "," "a,b" }}{{ $w := parseJSON `["a","c"]` }}{{ containsAll $w $t }} '
    "{{ containsAny $w $t }} {{ containsNone $w $t }} {{ containsNotAll $w $t }}",
    "parseJSON": '{{ with key "json" | parseJSON }}{{ .name }} {{ .port }} {{ .big }} {{ .on }} {{ .none }} '
    "{{ .list }} {{ .nested }} {{ .no }} {{ if eq .port 8080.0 }}same{{ end }}{{ end }}",
    "parseJSON-missing": '{{ $j := key "json" | parseJSON }}{{ index $j "no" }} {{ eq $j.no "x" }} {{ eq $j.no nil }} '
    '{{ index $j "no" | toJSON }} {{ parseJSON "" }}',
    "parseJSON-each": '{{ range ls "routes" }}{{ with .Value | parseJSON }}{{ .path }} {{ printf "%.0f" .weight }};'
    "{{ end }}{{ end }}",
    "toJSON": '{{ key "json" | parseJSON | toJSON }} {{ key "odd/lines" | toJSON }}',
    "toJSONPretty": '{{ key "json" | parseJSON | toJSONPretty }}',
    "toUnescapedJSON": '{{ $j := key "json" | parseJSON }}{{ toUnescapedJSON $j }} {{ toUnescapedJSONPretty $j }}',
    "toYAML": '{{ "{\\"size\\": 3}" | parseJSON | toYAML }}',
    "toYAML-values": '{{ key "json" | parseJSON | toYAML }}|{{ tree "app/" | explode | toYAML | indent 2 }}',
    "toYAML-texts": '{{ $all := key "yaml/texts" | parseJSON }}{{ toYAML $all }}'
    "{{ range $all }}|{{ toYAML . }}{{ end }}",
    "toYAML-keys": '{{ key "yaml/keys" | parseJSON | toYAML }} {{ parseYAML "{b: 1, 10: 1, 9: 1, 2.5: 1}" | toYAML }}',
    "toYAML-maps": '{{ with nomadVar "shop/db" }}{{ toYAML .ItemsMap }}{{ end }}'
    '{{ range service "web" }}|{{ toYAML .ServiceMeta }}|'
    "{{ toYAML .Tags }}{{ end }} {{ toYAML .No }}",
    "parseYAML-scalars": '{{ $all := key "yaml/scalars" | parseYAML }}{{ $all }} {{ toYAML $all }}',
    "parseYAML-structure": '{{ with key "yaml/structure" | parseYAML }}{{ . }} {{ add 1 .merged.size }} {{ .no }} '
    '{{ toYAML . }}{{ end }} {{ parseYAML "" }} {{ parseYAML "# only this" }}',
    "toTOML": '{{ key "toml" | parseJSON | toTOML }}',
    "toTOML-values": '{{ tree "app/" | explode | toTOML }}|{{ sprig_dict "n" 1 | toTOML }}|{{ toTOML "a" }}|'
    '{{ split "," "a,b" | toTOML }}',
    "sockaddr": '{{ sockaddr `GetAllInterfaces | include "name" "lo" | include "type" "IPv4" | attr "address"` }} '
    '[{{ sockaddr "GetPrivateIP" }}] [{{ sockaddr "GetPublicIP" }}]',
    "mergeMap": '{{ $b := `{"a":2,"n":{"y":2},"z":2,"b":2}` }}{{ $a := `{"a":1,"n":{"x":1},"z":""}` }}'
    "{{ mergeMap (parseJSON $a) (parseJSON $b) }} {{ mergeMapWithOverride (parseJSON $a) (parseJSON $b) }}",
    "explodeMap": '{{ parseJSON `{"a/b":1,"a/c/d":2,"e":3}` | explodeMap | toJSON }}',
    "base64": '{{ base64Encode "a?b>>" }} {{ base64URLEncode "a?b>>" }} {{ base64Decode "aGk=" }} '
    '{{ base64URLDecode "YT9iPj4=" }}',
    "hashes": '{{ sha256Hex "a" }} {{ md5sum "a" }} {{ hmacSHA256Hex "message" "key" }}',
    "scratch": '{{ scratch.Set "a" 1 }}{{ scratch.SetX "a" 2 }}{{ scratch.Get "a" }} {{ scratch.Key "b" }} '
    '{{ scratch.MapSet "m" "z" 1 }}{{ scratch.MapSetX "m" "y" 2 }}{{ scratch.MapValues "m" }} {{ scratch.Get "no" }}',
    "timestamp": '{{ timestamp "MST Z07:00" }} {{ len timestamp }} {{ timestamp "unix" | len }}',
    "sprig-strings": '{{ "a b" | sprig_title | sprig_quote }} {{ sprig_default "d" "" }} {{ sprig_trunc 2 "abc" }} '
    '{{ sprig_hasPrefix "a" "ab" }} {{ sprig_repeat 2 "x" }}',
    "sprig-types": '{{ sprig_kindOf (add 1 1) }} {{ sprig_kindOf node }} {{ sprig_typeIs "string" nodes }} '
    '{{ sprig_has (add 1 1) (sprig_list 2) }} {{ sprig_duration (parseInt "90") }} {{ sprig_duration 90 }} '
    '{{ sprig_durationRound (parseInt "7200000000001") }} [{{ (sprig_split "," "a")._1 }}]',
    "sprig-numbers": "{{ sprig_round 1.45 1 }} {{ sprig_round -2.5 0 }} {{ sprig_mulf 0 -7 }} "
    '{{ sprig_atoi "99999999999999999999" }} {{ sprig_semverCompare "1 - 2" "1.2.4-rc1" }}',
    "sprig-empty": '{{ sprig_regexSplit "," "" -1 | toJSON }} {{ sprig_slice sprig_list }}',
    "merge-null": '{{ $n := parseJSON `{"a":null,"b":null}` }}{{ mergeMap (sprig_dict "a" 0) $n }} '
    '{{ sprig_merge (sprig_dict "a" 0) $n }} {{ mergeMapWithOverride (sprig_dict "a" 0) $n }}',
    "no-record": '{{ $n := (node "nowhere").Node }}{{ printf "%v|%7v|%-7v|" $n $n $n }} {{ sprig_quote $n }} '
    '{{ sprig_squote $n }} {{ sprig_cat "a" $n }} {{ sprig_toString $n }} {{ sprig_toStrings $n }} '
    "{{ sprig_kindOf $n }} "
    '{{ sprig_default "d" $n }} {{ sprig_empty $n }} {{ sprig_coalesce $n 1 }} {{ sprig_typeIs "<nil>" $n }} '
    '{{ sprig_list $n nil | sprig_join "," }} {{ sprig_list $n 1 | sprig_compact }} {{ sprig_deepEqual $n nil }} '
    '{{ sprig_toJson $n }} {{ sprig_int $n }} {{ sprig_list $n }} {{ not $n }} {{ or $n "d" }} '
    "{{ sprig_sortAlpha $n }}",
    "type-of-byte": '{{ $b := index "a" 0 }}{{ printf "%T %#v %s %c" $b $b $b $b }} {{ sprig_kindOf $b }} '
    '{{ sprig_typeIs "int" $b }} {{ add $b 1 | printf "%T" }} {{ add $b $b | printf "%T" }} {{ eq $b 97 }} '
    '{{ minimum $b $b | printf "%T" }} {{ in (sprig_list 97) $b }} {{ sprig_has $b (sprig_list 97) }} '
    "{{ sprig_add $b 1 }}",
    "kinds": '{{ sprig_kindOf (loop 0) }} {{ sprig_kindOf (sprig_semver "1.2.3") }} {{ with nomadVar "shop/db" }}'
    "{{ sprig_kindOf . }} {{ sprig_kindOf .Parent.Items }} {{ sprig_kindOf .user }} {{ sprig_kindOf .ItemsMap }} "
    "{{ sprig_kindOf .Metadata.CreateTime }} {{ sprig_kindOf .Metadata.CreateTime.Time }} {{ print .Parent.Items }} "
    '{{ sprig_typeOf .Keys }} {{ sprig_typeOf .Values }}{{ end }} {{ sprig_kindOf (sprig_toDate "2006" "2020") }}',
    "types-of-lists": '{{ $l := split "," "a,b" }}'
    "{{ range sprig_list $l (slice $l 1) (sprig_slice $l 1) (sprig_rest $l) "
    '(sprig_splitList "," "a") (sprig_keys (sprig_dict "a" 1)) (sprig_toStrings 1) (sprig_sortAlpha (sprig_list 1)) '
    '(sprig_regexSplit "," "a" -1) (sprig_regexFindAll "a" "a" -1) datacenters (parseYAML "a: [1]") (parseYAML "") '
    '(sprig_values (sprig_dict)) (slice (sprig_list 1) 1) }}{{ printf "%T %#v" . . }}\n{{ end }}',
    "compare-bytes": '{{ $a := slice "\u00fc" 0 1 }}{{ $u := print $a (slice "\u00fc" 1) }}{{ eq $u "\u00fc" }} '
    '{{ sprig_has $u (sprig_list "\u00fc") }} {{ lt $a "\u00fc" }} {{ le "\xff" "\U0001f680" }} {{ gt $a "\u0100" }} '
    '{{ ge "\x80" "\u00fc" }} {{ in "\u00fc" $a }} {{ sprig_contains $a "\u00fc" }} {{ sprig_hasPrefix $a "\u00fc" }} '
    '{{ sprig_hasSuffix "\xbc" "\u00fc" }} {{ sprig_list "\xff" "\U0001f680" | sprig_sortAlpha }} '
    '{{ range sprig_dict "\xff" 1 "\U0001f680" 2 }}{{ . }}{{ end }}',
    "deepEqual": '{{ $l := split "," "a,b" }}{{ sprig_deepEqual $l (sprig_list "a" "b") }} '
    '{{ sprig_deepEqual $l (sprig_splitList "," "a,b") }} {{ sprig_deepEqual $l (sprig_deepCopy $l) }} '
    '{{ sprig_deepEqual (sprig_until 1) (sprig_list 0) }} {{ sprig_has $l (sprig_list (sprig_list "a" "b")) }} '
    '{{ sprig_deepEqual (parseYAML "a: b") (sprig_dict "a" "b") }} {{ sprig_deepEqual (service "no") sprig_list }} '
    '{{ range service "v2.web" }}{{ sprig_deepEqual .Tags (split "," "edge,v2") }}{{ end }}',
    "sortAlpha-in-place": '{{ $l := split "," "d,c,b,a" }}{{ $end := slice $l 2 }}'
    "{{ sprig_slice $l 1 | sprig_sortAlpha }} "
    "{{ $l }} {{ $end }} {{ sprig_toStrings $l | sprig_sortAlpha }} {{ $l }} {{ $end }} "
    '{{ $any := sprig_list "b" "a" }}{{ sprig_sortAlpha $any }} {{ $any }} {{ with nomadVar "shop/db" }}'
    "{{ sprig_sortAlpha .Values }} {{ .Values }} {{ range .Values }}{{ . }}{{ end }} {{ .Values | len }}{{ end }}",
    "json-of-yaml-list": '{{ parseYAML "[1, a]" | sprig_toJson }} {{ sprig_fromJson `{"a":"\\u00e9"}` }} '
    '{{ sprig_fromJson "{" }}',
    "sprig-records": '{{ sprig_concat (service "web") (service "v2.web") | sprig_uniq | len }}',
    "sprig-collections": '{{ sprig_list "b" "a" "b" | sprig_uniq | sprig_sortAlpha | sprig_join "," }} '
    '{{ sprig_dict "k" 1 | sprig_toJson }} {{ with service "web" }}{{ (sprig_first .).Port }}{{ end }}',
}
