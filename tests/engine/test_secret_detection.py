"""A value is a secret because of its name, its shape, its role or the spec's `secrets` key."""

import base64
import html
import json
import shlex
import subprocess

import msgspec
import pytest

from tests.engine.specs import build_spec, get_run_directory, read_stored_records
from vally.engine.masking import redact_all_values, redact_config, redact_stimulus
from vally.judges.evidence import EvidenceBlock, Passage, RenderedEvidence
from vally.spec.model import Stimulus
from vally.support.secret_detection import find_header_secrets, find_variable_secrets
from vally.support.secret_encodings import EscapedSecret
from vally.support.secret_index import SecretIndex
from vally.support.secrets import Secrets, is_masked_match

SECRET = "dummy4Kd8Wn2Hs6Yb"


@pytest.mark.parametrize(
    "name",
    [
        *("PGPASSWORD", "MYSQL_PWD", "GITHUB_PAT", "DB_PASS", "OPENAI_API_KEY", "GITHUB_TOKEN_2", "apiKey"),
        *("SECRET_KEY_BASE", "STRIPE_KEY", "SSH_PASSPHRASE", "npm_config__authToken", "COSMOS_PRIMARY_KEY"),
        *("OPENAI_KEY_PROD", "VAULT_SECRET_ID", "SSHPASS", "DBPASS", "PGPASS", "DB_PASS_PROD", "DB_PWD_PROD"),
    ],
)
def test_name_indicates_secret(name):
    assert set(find_variable_secrets(name, SECRET)) == {SECRET}


@pytest.mark.parametrize(
    "name",
    [
        *("PWD", "OLDPWD", "PATH", "MAX_TOKENS", "SORT_KEY", "TOKENIZERS_PARALLELISM", "NODE_ENV", "BYPASS"),
        *("TOKEN_FILE", "SECRET_NAME", "PASSWORD_MIN_LENGTH", "SSH_AUTH_SOCK", "PUBLIC_KEY", "EOS_TOKEN"),
        *("GIT_AUTHOR_NAME", "GIT_ASKPASS", "apiKeyEnv", "KEYBOARD", "COMPAT", "MAX_NEW_TOKEN"),
        *("COMPASS", "SSH_ASKPASS", "CACHE_BYPASS", "FIRST_PASS_PROD"),
    ],
)
def test_name_does_not_indicate_secret(name):
    assert list(find_variable_secrets(name, SECRET)) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("GOOGLE_APPLICATION_CREDENTIALS", "/home/Me/account.json"),
        ("SSH_KEY", "~/.ssh/id_ed25519"),
        ("PRIMARY_KEY", "customer_id"),
        ("POSTGRES_PASSWORD", "postgres"),
        ("INFLUXDB_PASSWORD", "influxdb"),
        ("DATABASE_URL", "postgres://postgres:postgres@localhost/orders"),
        ("REMOTE", "ssh://git@example.invalid:2222/repository"),
        ("REGISTRY", "https://example.invalid:8443/@scope/package"),
        ("START_COMMAND", "connect --token $SERVICE_TOKEN --password-file /run/password"),
        ("CI_COMMIT_MESSAGE", "auth: refactor the login"),
        ("DRAFT_S3_KEY", "reports/q3-draft.csv"),
        ("TEST_PASS_RATE", "0.95"),
        ("PWD", "/home/Me/Project1"),
        ("ACTION", "actions/checkout@v4"),
        ("PROFILE_URL", "https://example.invalid:8443/users/a@b.invalid"),
        ("START_COMMAND", "docker run -u www-data:www-data image"),
        ("START_COMMAND", "mysql -p orders; mkdir -pv directory"),
        ("START_COMMAND", 'curl -u "app:$PASSWORD" https://api.invalid'),
        ("KEY_COLUMN", "customer_name"),
        ("DATASET", "task-classification-with-a-long-name"),
    ],
)
def test_value_is_not_secret(name, value):
    assert list(find_variable_secrets(name, value)) == []


@pytest.mark.parametrize(
    "template",
    [
        "postgres://app:{}@db.invalid:5432/orders",
        "redis://:{}@cache.invalid",
        "https://{}@git.invalid/repository",
        "https://api.invalid/v1?format=json&access_token={}&page=1",
        "https://blob.invalid/container?sv=2024&sig={}",
        "AccountName=demo;AccountKey={};EndpointSuffix=invalid",
        "Server=db;Uid=app;Pwd={};",
        "Server=db; Uid=app; Pwd={};",
        "PWD={};UID=app;Server=db",
        "app:{}@tcp(db.invalid:3306)/orders",
        "jdbc:oracle:thin:app/{}@db.invalid:1521/orders",
        "sqlplus app/{}@orders",
        "curl -s -u app:{} https://api.invalid",
        "curl --user 'app:{}' https://api.invalid",
        "mysql -uapp -p{} orders",
        "sshpass -p {} ssh db.invalid",
        "host=db password={} dbname=orders",
        "-Xmx1g -Ddb.password={}",
        "login --api-key {} --verbose",
        'curl -H "Authorization: Bearer {}" https://api.invalid',
        '{{"user": "app", "client_secret": "{}"}}',
    ],
)
def test_value_pattern_matches_only_embedded_secret(template):
    assert set(find_variable_secrets("SETTING", template.format(SECRET))) == {SECRET}


@pytest.mark.parametrize("prefix", ["ghp_", "sk-proj-", "xoxb-", "glpat-"])
def test_token_format_indicates_secret(prefix):
    token = prefix + SECRET * 2

    assert set(find_variable_secrets("SETTING", token)) == {token}


@pytest.mark.parametrize(
    ("name", "template", "password"),
    [
        ("DB_PASSWORD", "{}", "/Xk9fP2mQ.Lr7"),
        ("DB_PASS_REPLICA", "{}", "Xk9f-P2mQ"),
        ("ORACLE_CONNECTION", "app/{}@orders", SECRET),
        ("SETTING", "postgres://app:{}@db.invalid/orders", "Xk9f/P2mQ"),
        ("SETTING", "Server=db;Password={};", "Ab1&Xk9f, P2mQ"),
    ],
)
def test_password_with_punctuation_is_masked_completely(name, template, password):
    value = template.format(password)

    assert Secrets(find_variable_secrets(name, value)).mask(value) == template.format("[REDACTED]")


def export_with_bash(value):
    command = ["bash", "-c", 'export VALUE="$1"; declare -p VALUE; printf %q "$VALUE"; set', "bash", value]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("escape", [export_with_bash, shlex.quote, html.escape])
@pytest.mark.parametrize("character", "$`'\"&<\\ !")
def test_escaped_secret_is_masked(escape, character):
    secrets = Secrets([f"Xk9fP2mQ{character}Zz81"])
    text = escape(f"Xk9fP2mQ{character}Zz81")

    assert "Xk9fP2mQ" not in secrets.mask(text)
    assert b"Xk9fP2mQ" not in secrets.mask_bytes(json.dumps(text).encode())


@pytest.mark.parametrize("template", ["TOKEN={}\n", "first\n{}", "\n-{}", "\x1b[0m{}", "é {}", "a%3D{}"])
@pytest.mark.parametrize(
    "token",
    [
        f"ghp_{SECRET * 2}",
        f"sk-proj-{SECRET * 2}",
        "AKIADUMMY4KD8WN2HS6Y",
        f"eyJ{SECRET}.eyJ{SECRET}.{SECRET}",
    ],
)
def test_unknown_token_is_masked_by_format(template, token):
    text, expected = template.format(token), template.format("[REDACTED]")

    assert Secrets().mask(text) == expected
    assert Secrets().mask_bytes(text.encode()) == expected.encode()
    assert Secrets().mask_json(msgspec.json.encode(text)) == msgspec.json.encode(expected)


@pytest.mark.parametrize(
    "token",
    [
        *(f"gh{kind}_{SECRET * 2}" for kind in "pousr"),
        *(
            prefix + SECRET * 2
            for prefix in ("github_pat_", "glpat-", "sk-", "sk_live_", "rk_test_", "xoxb-")
        ),
        *(prefix + SECRET * 3 for prefix in ("AIza", "ya29.", "hf_", "npm_", "gsk_", "pypi-AgE")),
        *(f"{prefix}DUMMY4KD8WN2HS6Y" for prefix in ("AKIA", "ASIA")),
        f"SG.{SECRET * 2}.{SECRET * 2}",
        f"eyJ{SECRET}.eyJ{SECRET}.{SECRET}",
        f"https://hooks.slack.com/services/{SECRET * 2}",
        f"https://discord.com/api/webhooks/{SECRET * 2}",
        f"-----BEGIN PRIVATE KEY-----\n{SECRET * 4}\n-----END PRIVATE KEY-----",
    ],
)
@pytest.mark.parametrize("line_count", [0, 1000])
def test_each_token_format_is_found_in_a_file(token, line_count):
    assert Secrets().has_secret_in(f"task-1 = {token}\n".encode() + b"other text\n" * line_count)


@pytest.mark.parametrize("separator", ["\n", "\\n", "\n+", "\r\n    ", "\n    12\t"])
def test_unknown_private_key_is_masked_line_by_line(separator):
    header, footer = "-----BEGIN RSA PRIVATE KEY-----", "-----END RSA PRIVATE KEY-----"
    text = separator.join([header, SECRET * 4, SECRET * 4, "dummy4==", footer])

    assert Secrets().mask(text) == separator.join([header, *["[REDACTED]"] * 3, footer])
    assert Secrets().has_secret_in(msgspec.json.encode(text))


def test_private_key_between_multibyte_borders_is_masked():
    lines = ["-----BEGIN RSA PRIVATE KEY-----", (SECRET * 4)[:64], "-----END RSA PRIVATE KEY-----"]
    text, secrets = "\n".join(f"│ {line:64} │" for line in lines), Secrets()
    expected = text.replace(lines[1], "[REDACTED]")

    assert secrets.mask_json(msgspec.json.encode(text)) == msgspec.json.encode(expected)
    assert secrets.mask_bytes(b"\xff" + text.encode()) == b"\xff" + expected.encode()
    assert SECRET not in RenderedEvidence([EvidenceBlock("output", "", [Passage(text)])], secrets).text


@pytest.mark.parametrize(
    "text",
    [
        f"task-{SECRET * 2}",
        "ghp_" + "x" * 36,
        "key = AKIAIOSFODNN7EXAMPLE",
        'text.removeprefix("-----BEGIN PRIVATE KEY-----").removesuffix("-----END PRIVATE KEY-----")',
    ],
)
def test_non_credential_text_with_similar_format_is_not_masked(text):
    assert Secrets().mask(text) == text


def test_private_key_is_secret():
    body = f"{SECRET * 3}\n{SECRET * 2}"
    key = f"-----BEGIN PRIVATE KEY-----\n{body}\n-----END PRIVATE KEY-----"

    assert set(find_variable_secrets("IDENTITY", key)) == {body}


def test_password_in_url_is_masked_after_decoding():
    secrets = Secrets(find_variable_secrets("SETTING", "mysql://app:p%40ss%2Fw0rd@db.invalid"))

    assert secrets.mask("p@ss/w0rd") == "[REDACTED]"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("Authorization", f"Bearer {SECRET}", {SECRET}),
        ("X-Gateway", SECRET, {SECRET}),
        ("Content-Type", "application/json", set()),
        ("X-Environment", "production", set()),
    ],
)
def test_header_is_secret_unless_name_is_standard_or_value_is_alphabetic(name, value, expected):
    assert set(find_header_secrets(name, value)) == expected


def assert_secret_is_not_stored(project):
    for path in get_run_directory(project).rglob("*"):
        assert path.is_dir() or SECRET.encode() not in path.read_bytes(), path


@pytest.mark.parametrize(
    "spec_keys",
    [
        {"environment": {"env": {"DATABASE_URL": f"postgres://app:{SECRET}@db.invalid"}}},
        {"environment": {"env": {"VENUE": SECRET}}, "secrets": ["VENUE"]},
        {"environment": {"commands": [f"PGPASSWORD={SECRET} true"]}},
        {"graders": [{"type": "run-command", "config": {"command": "true", "env": {"API_KEY": SECRET}}}]},
        {"graders": [{"type": "run-command", "config": {"command": "true", "args": ["--token", SECRET]}}]},
        {"hooks": {"setup": [f"true --password {SECRET}"]}},
    ],
)
def test_secret_in_spec_is_not_stored(project, spec_keys):
    project.write("value.txt", SECRET)
    project.write("eval.yaml", build_spec('cat "$VALLY_SPEC_DIR/value.txt" | tee copy.txt', **spec_keys))

    project.run("eval", "-e", "eval.yaml")

    assert read_stored_records(project)[0]["trajectory"]["output"] == "[REDACTED]"
    assert_secret_is_not_stored(project)


def test_inherited_variable_declared_as_secret_is_not_stored(project):
    project.write("eval.yaml", build_spec("echo $VENUE", secrets=["VENUE"]))

    project.run("eval", "-e", "eval.yaml", env={"VENUE": SECRET})

    assert read_stored_records(project)[0]["trajectory"]["output"] == "[REDACTED]"
    assert_secret_is_not_stored(project)


def test_token_that_the_agent_reads_from_a_file_is_not_stored(project):
    project.write("value.txt", f"ghp_{SECRET * 2}")
    command = 'cat "$VALLY_SPEC_DIR/value.txt" | tee copy.txt; git init -q; git add copy.txt'
    graders = [{"type": "run-command", "config": {"command": "cat copy.txt; false"}}]
    project.write("eval.yaml", build_spec(command, graders=graders))

    project.run("eval", "-e", "eval.yaml")

    record = read_stored_records(project)[0]
    assert record["trajectory"]["output"] == "[REDACTED]"
    assert record["redacted"] is True
    assert_secret_is_not_stored(project)


def test_secret_param_is_not_stored(project):
    project.write("eval.yaml", build_spec("cat", [{"name": "task", "prompt": "Log in with ${API_TOKEN}"}]))

    project.run("eval", "-e", "eval.yaml", "--param", f"API_TOKEN={SECRET}")

    assert read_stored_records(project)[0]["trajectory"]["stimulus"]["prompt"] == "Log in with [REDACTED]"
    assert_secret_is_not_stored(project)


def test_non_secret_env_value_is_stored(project):
    project.write("eval.yaml", build_spec("echo $NODE_ENV", environment={"env": {"NODE_ENV": "production"}}))

    project.run("eval", "-e", "eval.yaml")

    trajectory = read_stored_records(project)[0]["trajectory"]
    assert trajectory["output"] == "production"
    assert trajectory["stimulus"]["environment"]["env"] == {"NODE_ENV": "production"}


def build_stimulus(**environment):
    return msgspec.convert({"name": "task", "environment": environment}, Stimulus)


def test_redacted_stimulus_retains_only_non_secret_values():
    env = {"NODE_ENV": "production", "DB_PASS": "abc", "DB": "mysql://app:app@db/orders", "VENUE": "x"}

    redacted = redact_stimulus(build_stimulus(env=env, secrets=["VENUE"]))

    assert redacted.environment.env == {
        "NODE_ENV": "production",
        "DB_PASS": "[REDACTED]",
        "DB": "mysql://app:[REDACTED]@db/orders",
        "VENUE": "[REDACTED]",
    }


def test_redacted_stimulus_has_no_mcp_server_secret():
    server = {
        "type": "http",
        "url": f"https://mcp.invalid?token={SECRET}",
        "args": ["--api-key", SECRET],
        "headers": {"X-Gateway": SECRET},
    }

    redacted = redact_stimulus(build_stimulus(mcpServers={"search": server}))

    assert SECRET.encode() not in msgspec.json.encode(redacted)


def test_redacted_config_preserves_variable_names():
    config = {"apiKey": SECRET, "provider": {"apiKeyEnv": "GATEWAY"}, "max_tokens": 5}

    assert redact_config(config) == config | {"apiKey": "[REDACTED]"}


def test_stimulus_of_previous_formats_has_no_env_value():
    stimulus = redact_all_values(build_stimulus(env={"NODE_ENV": "production"}, secrets=["VENUE"]))

    assert stimulus == build_stimulus(env={"NODE_ENV": "[REDACTED]"})


def test_candidate_count_does_not_grow_with_secret_count():
    index = SecretIndex()
    for number in range(5000):
        index.add(EscapedSecret(f"shared-prefix-{number:05}"))

    assert len(index.find_candidates("the key is shared-prefix-04321")) < 300


@pytest.mark.parametrize("number", [0, 100, 299])
def test_one_of_many_secrets_is_masked_in_each_encoding(number):
    values = [f"shared/prefix/{'x' * 50}/{index:03}/end" for index in range(300)]
    secrets, value = Secrets(values), values[number]
    wrapped = base64.encodebytes(f"123{value}".encode())

    assert secrets.mask(f"a {value} b") == "a [REDACTED] b"
    assert secrets.mask(value.replace("/", "%2F")) == "[REDACTED]"
    assert secrets.mask_bytes(wrapped).startswith(b"MTIz[REDACTED]")
    assert secrets.has_secret_in(msgspec.json.encode(wrapped.decode()))


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ({"commands": ["PGPASSWORD=rotated psql [a]*"]}, True),
        ({"commands": ["PGPASSWORD=rotated psql a"]}, False),
        ({"commands": ["PGPASSWORD=rotated psql [a]*", "true"]}, False),
        ({}, False),
    ],
)
def test_mask_in_recorded_value_matches_any_text(current, expected):
    assert is_masked_match({"commands": ["PGPASSWORD=[REDACTED] psql [a]*"]}, current) is expected


def test_workspace_is_rebuilt_when_setup_command_has_secret(project):
    graders = [{"type": "file-exists", "config": {"path": "a.txt"}}]
    environment = {"commands": ["PGPASSWORD=postgres true"]}
    project.write("eval.yaml", build_spec("touch a.txt", graders=graders, environment=environment))
    project.run("eval", "-e", "eval.yaml")

    result = project.run(
        "regrade", get_run_directory(project), "--all", "--require-pass", "--output-dir", "new"
    )

    assert result.exit_code == 0, result.stderr
