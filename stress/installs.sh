#!/usr/bin/env bash
# Installs the committed tree in every way that users do, outside the checkout, and checks each install.
# Usage: stress/installs.sh PYTHON...   (the oldest and the newest supported versions)
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$1" -m venv tools
tools/bin/pip install --quiet build pipx uv
git clone --quiet "$root" source
tools/bin/python -m build --outdir dist source >/dev/null
export PATH=$work/tools/bin:$PATH

check_install() (
  vally=$1
  cd "$(mktemp -d -p "$work")"
  "$vally" init >/dev/null
  "$vally" eval -e evals/hello/eval.yaml --executor mock --require-pass >/dev/null
  "$vally" grade -e evals/hello/eval.yaml --require-pass vally-results/* >/dev/null
  printf 'question,answer\nSay 4.,4\n' >rows.csv
  cat >rows.yaml <<'END'
name: rows
stimuli:
  - name: row
    dataset: {path: rows.csv}
    prompt: "{{ question }}"
    graders: [{type: output-number, config: {expected: "{{ answer }}"}}]
END
  "$vally" eval -e rows.yaml --executor mock --require-pass >/dev/null
  echo '{name: checks, graders: [{type: output-contains, config: {substring: hello}}]}' >checks.yaml
  echo '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "hello"}]}' |
    "$vally" grade -e checks.yaml --require-pass --output jsonl >/dev/null 2>report.txt
  "$vally" serve vally-results --port 38471 >/dev/null 2>&1 &
  trap 'kill $!; wait' EXIT
  for path in api/runs ""; do
    curl --silent --fail --noproxy '*' --retry 20 --retry-connrefused --retry-delay 1 "http://127.0.0.1:38471/$path" | grep -q 'items\|<script'
  done
)

for python in "$@"; do
  for source in "$work"/dist/*.whl "$work"/dist/*.tar.gz "git+file://$work/source"; do
    rm -rf env
    "$python" -m venv env/pip
    env/pip/bin/pip install --quiet "$source"
    PIPX_HOME=$work/env/pipx PIPX_BIN_DIR=$work/env/pipx/bin PIPX_MAN_DIR=$work/env/man \
      pipx install --quiet --python "$python" "$source" >/dev/null 2>&1
    UV_TOOL_DIR=$work/env/uv UV_TOOL_BIN_DIR=$work/env/uv/bin uv tool install --quiet --python "$python" "$source"
    for installer in pip pipx uv; do
      check_install "$work/env/$installer/bin/vally"
      echo "ok: $("$python" --version), $installer, ${source##*/}, $(du -sm "env/$installer" | cut -f1) MB"
    done
  done
done

echo "The tests, on the lowest versions that pyproject.toml allows:"
uv pip compile --quiet --python "$1" --resolution lowest-direct --extra mcp --extra trio --no-deps source/pyproject.toml >lowest.txt
uv venv --quiet --python "$1" lowest
uv pip install --quiet --python lowest --constraint lowest.txt --editable 'source[dev]'
cd source && ../lowest/bin/pytest --quiet -n auto
