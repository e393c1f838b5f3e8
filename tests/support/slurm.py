"""A real Slurm of two nodes. Run it inside scripts/loopback-only, with a folder and sbatch's words.

It submits one job, waits until that has left the queue, and prints its last record.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=a NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=4 RealMemory=8000
NodeName=b NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=4 RealMemory=8000
PartitionName=all Nodes=a,b Default=YES State=UP
"""


def said(*command):
    return subprocess.check_output(command, text=True).strip()


def main(folder, *words):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not inside loopback-only"
    # Slurm's resolver takes a machine that has only 127.0.0.1 to have no IPv4 at all.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(_CONFIGURATION.format(host=host, folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    (folder / "munge.key").write_bytes(os.urandom(128))
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    subprocess.run(["munged", "--force", f"--socket={folder}/munge.socket", *files], check=True)
    for daemon in (["slurmctld"], ["slurmd", "-N", "a"], ["slurmd", "-N", "b"]):
        subprocess.run(daemon, check=True)
    job = said("sbatch", "--parsable", f"--output={folder}/job.out", *words)
    while state := said("squeue", "--noheader", "--format=%T"):
        if state == "PENDING":  # a test may have cut the limit short, and a requeue keeps that
            subprocess.run(["scontrol", "update", f"JobId={job}", "TimeLimit=90"])
        time.sleep(1)
    print(said("scontrol", "show", "job", job))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
