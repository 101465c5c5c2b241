import pytest

from reconciler.model.jobs.nomad_blocks import reads_data, why_written_again
from reconciler.model.jobs.nomad_job import NomadBlock


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{{ range service "web" }}{{ end }}', True),
        ('{{- with $v := (nomadVar "a") -}}{{ end }}', True),
        ('{{ print "}}" (key "a") }}', True),
        ('{{ "a"|keyExists }}', True),
        ('service {{ env "key" }} secret', False),
        ("{{/* it's a key */}} {{ $key := .service }} {{ `tree` }}", False),
        ('{{ "' * 100_000, False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_only_a_call_of_a_data_function_counts_as_reading_data(text, expected):
    assert reads_data(text) is expected


def test_a_block_has_its_own_delimiters():
    assert reads_data('[[ key "a" ]]', "[[", "]]") and not reads_data('{{ key "a" }}', "[[", "]]")


def test_a_block_is_written_again_when_any_watched_block_of_its_task_reads_data():
    plain, reading = NomadBlock(embedded_tmpl="x"), NomadBlock(embedded_tmpl='{{ key "a" }}', dest_path="local/b")
    once = reading.model_copy(update={"once": True})
    assert why_written_again(reading, [reading]) == "its own block reads data"
    assert why_written_again(plain, [plain, reading]) == "the task's block for local/b reads data"
    assert why_written_again(plain, [plain, once]) == why_written_again(once, [once, reading]) == ""
    assert "may read data" in why_written_again(NomadBlock(source_path="local/in"), [])
