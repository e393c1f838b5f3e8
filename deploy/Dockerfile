# The one image for the head and the workers, of cluster.yaml and of deploy/rayjob.yaml.
# It has never been built. From the project's folder:
#
#   docker build --platform linux/amd64 -f deploy/Dockerfile -t REGISTRY/sweeper:TAG .
FROM rayproject/ray:2.61.0-py311-gpu

COPY --chown=ray deploy/requirements.txt /tmp/requirements.txt
RUN pip install --no-cache-dir --no-deps -r /tmp/requirements.txt

COPY --chown=ray pyproject.toml README.md /tmp/project/
COPY --chown=ray actors /tmp/project/actors
COPY --chown=ray bounds /tmp/project/bounds
COPY --chown=ray jobs /tmp/project/jobs
COPY --chown=ray sweeper /tmp/project/sweeper
RUN pip install --no-cache-dir --no-deps /tmp/project && rm -r /tmp/project
# The pins lie over the base image's packages, so a clash must show here and not on a node.
RUN python -c "import actors.executor, boto3, vllm" && sweeper --help

# SWEEPER_CONTAINER refuses a run folder that is not on a mounted volume.
# The rest bound Ray's logs as actors/logs.py does, with more room for the autoscaler's.
ENV HF_HOME=/models SWEEPER_CONTAINER=1 \
    RAY_ROTATION_MAX_BYTES=16000000 RAY_ROTATION_BACKUP_COUNT=2 RAY_event_log_reporter_enabled=0
