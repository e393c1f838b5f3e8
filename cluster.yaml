# A Ray cluster on AWS: a CPU head, and spot GPU workers that scale from zero.
# docs/cluster.md says what to fill in. This file has never been tried on a real cloud.
cluster_name: reachability-sweeper
max_workers: 10
upscaling_speed: 8
idle_timeout_minutes: 2
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: sweeper
  head_image: rayproject/ray:2.61.0-py311-cpu
  worker_image: rayproject/ray:2.61.0-py311-gpu
  run_options:
    - --ulimit nofile=65536:65536
    - --volume /mnt/models:/models
    - --env HF_HOME=/models
    - --env AWS_REGION=us-west-2

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps replicas off the driver's node
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image ami-REPLACE_ME  # Ubuntu with Docker and a current NVIDIA driver
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu-7b:  # one L40S
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
  gpu-40b:  # four L40S
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}

# Every node installs the checkout from which `ray up` is run. Ray would hash all of `.`.
file_mounts:
  ~/reachability-sweeper/sweeper: sweeper
  ~/reachability-sweeper/actors: actors
  ~/reachability-sweeper/bounds: bounds
  ~/reachability-sweeper/jobs: jobs
  ~/reachability-sweeper/pyproject.toml: pyproject.toml
  ~/reachability-sweeper/constraints.txt: constraints.txt
  ~/reachability-sweeper/README.md: README.md
rsync_exclude: ["**/__pycache__"]

# The model cache is an EFS file system: all nodes share it, and it outlives the cluster.
initialization_commands:
  - command -v mount.nfs4 || (sudo apt-get update && sudo apt-get install -y nfs-common)
  - sudo mkdir -p /mnt/models
  - >-
    mountpoint -q /mnt/models ||
    sudo mount -t nfs4 -o nfsvers=4.1,hard,noresvport fs-REPLACE_ME.efs.us-west-2.amazonaws.com:/ /mnt/models
  - sudo chmod 1777 /mnt/models

setup_commands:
  - cd ~/reachability-sweeper && pip install -c constraints.txt .
head_setup_commands:
  - pip install boto3
worker_setup_commands: []

head_start_ray_commands:
  - >-
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
