#!/usr/bin/env bash
# Tests and times the GPU path from this checkout, offline, on one GPU or several.
#
#   ci/gpu.sh [STAGE...]    default: all of them; their limits add up to under 10 minutes
#
# PYTHON needs the dependencies, the cu12 or cu13 extra's packages, pytest, pytest-timeout and
# torch_geometric, but not gnnscatter itself. Logs go to LOGS (default: build/gpu).
# Nothing of NVSHMEM's is set here, so the stages get the defaults that a user gets.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
logs=${LOGS:-build/gpu}
stages=(compile kernels one-pe two-pes signals commands layers sanitizer targets fused)
chosen=("${@:-${stages[@]}}")
for name in "${chosen[@]}"; do
  if [[ " ${stages[*]} " != *" $name "* ]]; then
    echo "a stage must be one of ${stages[*]}, but is $name" >&2
    exit 2
  fi
done

packages=$(mktemp -d)
trap 'rm -r "$packages"' EXIT
ln -s "$PWD/gnnscatter" "$packages/gnnscatter"
ln -s "$PWD/cuda" "$packages/gnnscatter_cuda"
ln -s "$PWD/apps" "$packages/gnnscatter_apps"
export PYTHONPATH=$packages${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo

# Without this, the tests would skip and every stage would pass.
if ! arch=$(timeout 30 "$python" -c \
  'import torch; print("sm_%d%d" % torch.cuda.get_device_capability())' 2>/dev/null); then
  echo "ci/gpu.sh needs a GPU that torch sees:" >&2
  timeout 30 "$python" -m gnnscatter_apps doctor >&2
  exit 2
fi

mkdir -p "$logs"
table=() failed=0

# stage NAME SECONDS COMMAND...: timeout ends the command's whole process group.
stage() {
  local name=$1 limit=$2 began=$SECONDS result=passed
  shift 2
  [[ " ${chosen[*]} " == *" $name "* ]] || return 0
  echo "== $name"
  timeout --kill-after=2 "$limit" "$@" >"$logs/$name.log" 2>&1
  case $? in
    0) ;;
    124 | 137) result="timed out" failed=1 ;;
    127) result="not installed" failed=1 ;;
    *) result=FAILED failed=1 ;;
  esac
  if [[ $result == passed && $name != targets && $name != fused ]]; then
    tail -n 1 "$logs/$name.log"
  else
    tail -n 40 "$logs/$name.log"
  fi
  table+=("$(printf '%-13s%-15s%4d s' "$name" "$result" $((SECONDS - began)))")
}

pytest=("$python" -m pytest -q --tb=short -p no:cacheprovider)
stage compile 45 "$python" -m gnnscatter_apps doctor --compile "$arch"
stage kernels 35 "${pytest[@]}" tests/test_cuda_{,exchange_}kernels.py -k hardware
stage one-pe 30 "${pytest[@]}" tests/test_cuda_transport.py -k "hardware and one_pe"
stage two-pes 40 "${pytest[@]}" tests/test_cuda_transport.py -k "hardware and two_pes"
stage signals 50 "${pytest[@]}" tests/test_cuda_{hardware,graphs}.py -k hardware
stage commands 90 "$python" ci/gpu_commands.py
stage layers 100 env GNNSCATTER_TEST_DEVICE=cuda GNNSCATTER_TEST_BACKENDS=nvshmem,torch \
  "${pytest[@]}" tests/test_conformance.py tests/test_{softmax,layers_dropout}.py
# torch's allocator would hide an access past the end of a tensor.
stage sanitizer 40 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
  compute-sanitizer --tool memcheck --error-exitcode 1 "$python" tests/test_cuda_kernels.py
stage targets 70 "$python" ci/gpu_targets.py --check
stage fused 90 "$python" ci/gpu_targets.py --layers --check

printf '\n%s; logs in %s\n' "$arch" "$logs"
printf '%s\n' "${table[@]}"
exit $failed
