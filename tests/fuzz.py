"""Run many hostile programs against NumPy: `python tests/fuzz.py reference|TARGET FIRST COUNT [SCHEDULE]`."""

import sys
import traceback

from support import reference_backend, verifying
from support.random_programs import check_hostile

from stencil_nb.runtime.dispatch import builds


def main(target, first, count, schedule=""):
    if target == "reference":
        target, builds.load_backend = "numba", lambda _: reference_backend
    verifying.verify_passes()
    failed = []
    for seed in range(first, first + count):
        try:
            verifying.faults.clear()
            check_hostile(seed, target=target, schedule=schedule)
            assert not verifying.faults, verifying.faults
        except Exception as error:
            failed.append(seed)
            print(f"seed {seed}: {traceback.format_exception_only(error)[0][:300].strip()}", flush=True)
            if count == 1:
                raise
    print(f"{count - len(failed)} passed, {len(failed)} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(int, sys.argv[2:4]), *sys.argv[4:]))
