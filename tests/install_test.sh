#!/usr/bin/env bash
# install_test.sh BUILD_FOLDER CXX CC
# The installed program and the archive's must work alone, and the package must build the examples.
set -euxo pipefail
source=$(cd "$(dirname "$0")/.." && pwd)
build=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

cmake --install "$build" --prefix "$work/first place" >/dev/null
mv "first place" installed
# What `make package` packs, without the minute that compressing takes.
cp -r installed unpacked
cmake -DPREFIX="$work/unpacked" -P "$source/cmake/bundle.cmake"
if ldd unpacked/bin/meshtrain | grep '=>' | grep -Ev "=> ($work/unpacked|(/usr)?/lib)"; then exit 1; fi

for prefix in installed unpacked; do
  # Nothing may lead back to the checkout, which can be gone.
  if readelf --dynamic "$prefix/bin/meshtrain" | grep -F "$build"; then exit 1; fi
  env -i "$prefix/bin/meshtrain" train "$prefix/share/meshtrain/configs/demo.toml" --nproc 2 \
    --job.device=cpu --job.dump_folder="run-$prefix" --training.steps=2 \
    --training.dataset_path="$prefix/share/doc/meshtrain/README.md"
  env -i "$prefix/bin/meshtrain" inspect "run-$prefix" --verify >/dev/null
done

if find installed/include -path '*/detail/*' | grep .; then exit 1; fi
for example in own_loop own_model; do
  env -u CMAKE_PREFIX_PATH CXX="$2" CC="$3" cmake -S "$source/examples/$example" -B "$example" \
    -DCMAKE_PREFIX_PATH="$work/installed"
  cmake --build "$example"
done
timeout 100 own_model/own_model train "$source/examples/own_model/config.toml" --nproc 2 \
  --job.device=cpu --training.steps=2 --training.token_cache=tokens \
  --training.dataset_path="$source/README.md" | grep 'step: 1 .* z_loss'
timeout 100 own_loop/own_loop 1 1 >alone
timeout 100 own_loop/own_loop 2 3 >sharded
paste alone sharded | awk '
  NR == 1 { first = $1 }
  { print; last = $1; if (NF != 2 || ($1 - $2) ^ 2 > 1e-8) differs = 1 }
  END { exit differs || NR != 20 || !(last < first / 4) }'
