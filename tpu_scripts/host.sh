#!/usr/bin/env bash
# Runs on each host: host.sh setup | start TASK | state TASK | signal TASK NAME
# TASK is doctor or job. Each has a folder beside this file with its log, pid, exit and lock.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
task=${2:-}

enter_work() {
  job_folder='' job_arguments=() job_packages=()
  export REASONJAX_COORDINATOR=auto JAX_COMPILATION_CACHE_DIR=$root/jax-cache PYTHONUNBUFFERED=1
  # shellcheck source=/dev/null
  source "$root/settings.sh"
  mkdir -p "$root/project/$job_folder"
  cd "$root/project/$job_folder"
}

setup() {
  cd "$root"
  task=doctor signal KILL # one left by an interrupted launch would hold the TPU
  rm -rf library job/exit
  # Remove the last launch's files, and keep whatever its job wrote among them.
  if [[ -f unpacked ]]; then xargs -r -d '\n' rm -f -- <unpacked; fi
  tar -xzvf code.tar.gz --no-same-owner --quoting-style=literal | sed -n '/^project\//p' >unpacked
  if [[ ! -x bin/uv ]]; then
    curl -LsSf --retry 5 https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$root/bin sh
  fi
  if [[ ! -d venv ]]; then bin/uv venv --no-project --python 3.12 "$root/venv"; fi
  enter_work
  local constraints=--constraint=$root/library/constraints.txt
  install_packages "$constraints" "${job_packages[@]}" && return
  # A pin given by --install takes precedence. uv keeps every installed version that satisfies it.
  # --no-config ignores the copy of the constraints in a reasonjax checkout's pyproject.toml.
  echo "Installation failed with constraints.txt. Retrying with --install packages unconstrained."
  install_packages --no-config "$constraints"
  install_packages --no-config "${job_packages[@]}"
}

install_packages() {
  "$root/bin/uv" pip install --python "$root/venv" --reinstall-package reasonjax \
    "$root/library" 'jax[tpu]' 'etils[epath-gcs]' "$@"
}

# The detached process holds the lock, so neither a reboot nor a reused pid can fool `state`.
start() {
  mkdir -p "$root/$task" && cd "$root/$task"
  exec 9>lock
  flock -w 2 9 || return 0 # already started: gcloud repeats a command if the connection drops
  rm -f exit pid
  setsid bash "$root/host.sh" run "$task" </dev/null >>log 2>&1 &
  until [[ -s pid || -s exit ]]; do sleep 0.05; done
}

run() {
  trap 'echo $? >"$root/$task/exit"' EXIT
  trap 'exit 143' TERM
  enter_work
  if [[ $task == doctor ]]; then job_arguments=(doctor); fi
  PATH=$root/venv/bin:$PATH reasonjax "${job_arguments[@]}" 9>&- &
  echo $! >"$root/$task/pid"
  wait $!
}

# Prints running, an exit status, or idle (never started, or cut off by a reboot).
state() {
  if [[ -f $root/$task/lock ]] && ! flock -sn "$root/$task/lock" true; then
    echo running
  elif [[ -s $root/$task/exit ]]; then
    cat "$root/$task/exit"
  else
    echo idle
  fi
}

signal() {
  if [[ $(state) == running ]]; then kill -s "$1" "$(<"$root/$task/pid")" || true; fi
}

case $1 in
  setup) setup ;;
  start) start ;;
  run) run ;;
  state) state ;;
  signal) signal "$3" ;;
esac
