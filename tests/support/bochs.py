"""Runs a static Linux program on a processor that Bochs emulates, and exits with its status."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MACHINE = """\
cpu: model={model}, ips=200000000, reset_on_triple_fault=0
memory: guest=512, host=512
romimage: file=$BXSHARE/BIOS-bochs-latest, options=fastboot
vgaromimage: file=$BXSHARE/VGABIOS-lgpl-latest
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=kernel.log
com2: enabled=1, mode=file, dev=program.log
display_library: term
sound: driver=dummy
speaker: enabled=0
panic: action=fatal
log: bochs.log
"""
KERNEL_OPTIONS = (
    "console=ttyS0,115200 quiet mitigations=off cryptomgr.notests",
    # A kernel panic ends the emulation.
    "panic=-1 reboot=triple",
    # Linux does not boot with these features as Bochs has them.
    "no5lvl clearcpuid=fsrm,amx_tile",
)
INIT = """\
#!/busybox sh
/busybox mount -t devtmpfs none /dev
/program {arguments} >/dev/ttyS1 2>&1
echo "exit status $?." >/dev/ttyS0
/busybox poweroff -f
"""
BOOT_LOADER = ("/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32")


def write_disc(folder, kernel, program, arguments):
    root, disc = folder / "root", folder / "disc"
    root.mkdir()
    shutil.copy("/bin/busybox", root)
    shutil.copy(program, root / "program")
    (root / "init").write_text(INIT.format(arguments=shlex.join(arguments)))
    (root / "init").chmod(0o755)
    archive = ("/bin/busybox", "cpio", "-o", "-H", "newc")
    names = b"busybox\nprogram\ninit\n"
    initrd = subprocess.check_output(archive, input=names, cwd=root, stderr=subprocess.DEVNULL)

    disc.mkdir()
    (disc / "initrd").write_bytes(initrd)
    shutil.copy(kernel, disc / "linux")
    for path in BOOT_LOADER:
        shutil.copy(path, disc)
    (disc / "isolinux.cfg").write_text(f"default linux initrd=initrd {' '.join(KERNEL_OPTIONS)}\n")
    boot = ("-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table")
    subprocess.run(["genisoimage", "-quiet", *boot, "-o", folder / "boot.iso", disc], check=True)


def emulate(folder, model, timeout):
    """Prints the program's output, and returns its exit status."""
    (folder / "bochsrc").write_text(MACHINE.format(model=model))
    problem = "the machine stopped before the program ended"
    with (folder / "start.log").open("w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        settings = {"cwd": folder, "env": os.environ | {"TERM": "vt100"}, "timeout": timeout}
        try:
            # The status of Bochs is 1 even after a normal power-off.
            subprocess.run(["bochs", "-q", "-f", "bochsrc"], check=False, **streams, **settings)
        except subprocess.TimeoutExpired:
            problem = f"timed out after {timeout} s"

    logs = {path.stem: path.read_text(errors="replace") for path in folder.glob("*.log")}
    print(logs.get("program", ""), end="", flush=True)
    ended = re.search(r"exit status (\d+)\.", logs.get("kernel", ""))
    if not ended:
        lines = (logs["start"].splitlines()[-8:], logs.get("kernel", "").splitlines()[-40:])
        sys.exit("\n".join([*lines[0], *lines[1], f"{model}: {problem}"]))
    status = int(ended[1])
    if status > 128:
        print(f"{logs['kernel']}{model}: killed by signal {status - 128}", file=sys.stderr)
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    kernel = max(Path("/boot").glob("vmlinuz-*"), default=None)
    parser.add_argument("--kernel", default=kernel, required=not kernel, help="default: from /boot")
    parser.add_argument("--timeout", type=int, default=1800, help="in seconds")
    parser.add_argument("model", help="one of those that `bochs --help cpu` lists")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_disc(Path(name), options.kernel, options.program, options.arguments)
        return emulate(Path(name), options.model, options.timeout)


if __name__ == "__main__":
    sys.exit(main())
