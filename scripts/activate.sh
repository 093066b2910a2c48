# Source this from bash: it makes .venv, installs into it when the requirements have changed, and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
wanted=$(cat "$root/setup.cfg" "$root/requirements-dev.txt" | cksum)
unset PYTHONDONTWRITEBYTECODE # modules are compiled when they are first used, which halves the installation
if [ "$(cat "$root/.venv/.installed" 2>/dev/null)" != "$wanted" ]; then
    python=${PYTHON:-python3}
    is_supported='import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))'
    if ! "$root/.venv/bin/python" -c "$is_supported" 2>/dev/null; then
        if ! "$python" -c "$is_supported"; then
            echo "error: $python is not Python 3.11, 3.12 or 3.13. Name one of those, as in: PYTHON=python3.12 $0" >&2
            return 1
        fi
        "$python" -m venv --clear "$root/.venv" || return 1 # without --clear it would keep another Python
    fi
    echo "Installing into $root/.venv ..." >&2
    (cd "$root" && .venv/bin/python -m pip install --quiet --no-compile -r requirements-dev.txt) &&
        echo "$wanted" >"$root/.venv/.installed" || return 1
fi
export PATH="$root/.venv/bin:$PATH"
