# A Ray cluster on AWS: a CPU head, and spot GPU workers that scale from zero.
# docs/cluster.md says what to fill in. This file has never been tried on a real cloud.
cluster_name: reachability-sweeper
max_workers: 11
upscaling_speed: 8
idle_timeout_minutes: 2
auth_mode: token

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c  # each needs an EFS mount target
  # For a node type with no SecurityGroupIds, Ray would otherwise make a group open to the world.
  security_group: {GroupName: reachability-sweeper-nodes}
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: sweeper
  image: REGISTRY/sweeper:TAG  # built from deploy/Dockerfile
  run_options:
    - --ulimit nofile=65536:65536
    - --volume /mnt/models:/models
    - --env AWS_REGION=us-west-2

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps replicas off the driver's node
    node_config:
      InstanceType: m6i.xlarge
      # The two outputs of deploy/aws.yaml. Without these lines, Ray would open SSH to the world,
      # and give the head all of EC2 and S3. Workers need no role.
      SecurityGroupIds: &group [sg-REPLACE_ME]
      IamInstanceProfile: {Name: profile-REPLACE_ME}
      ImageId: &image ami-REPLACE_ME  # Ubuntu with Docker, NVIDIA's driver and its runtime
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu-7b:  # one L40S
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    labels: {sweeper-least-gpus: "1"}  # keeps replicas that use no GPU off it
    node_config:
      InstanceType: g6e.2xlarge
      SecurityGroupIds: *group
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      InstanceInitiatedShutdownBehavior: terminate
      # It runs from boot, so it also ends a node that the head never got to set up.
      UserData: &power_off_without_a_head |
        #!/bin/bash
        watch() {
          deadline=$((SECONDS + ${JOIN_SECONDS:-1800}))
          while [ $SECONDS -lt $deadline ]; do
            if [ -n "$(ss -Htn state established "dport = :${HEAD_PORT:-6379}")" ]; then
              deadline=$((SECONDS + ${ALONE_SECONDS:-300}))
            fi
            sleep 1
          done
          poweroff
        }
        export -f watch
        setsid bash -c watch </dev/null >/dev/null 2>&1 &
  gpu-40b:  # four L40S
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    labels: {sweeper-least-gpus: "2"}  # keeps one-GPU replicas on the small nodes
    node_config:
      InstanceType: g6e.12xlarge
      SecurityGroupIds: *group
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      InstanceInitiatedShutdownBehavior: terminate
      UserData: *power_off_without_a_head
  cpu:  # for jobs that ask for no GPU
    min_workers: 0
    max_workers: 1
    resources: {CPU: 8}
    node_config:
      InstanceType: m6i.2xlarge
      SecurityGroupIds: *group
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      InstanceInitiatedShutdownBehavior: terminate
      UserData: *power_off_without_a_head

initialization_commands:
  # The head has the workers' machine image, so a wrong one fails before any GPU is paid for.
  - >-
    docker info -f '{{.Runtimes}}' | grep -q nvidia-container-runtime ||
    { echo "The machine image needs NVIDIA's container runtime, registered with Docker, and its user in the group docker."; exit 1; }
  - >-
    [ "$(sudo modinfo -F version nvidia | cut -d. -f1)" -ge 580 ] ||
    { echo "The machine image needs NVIDIA's driver 580 or newer."; exit 1; }
  # The model cache is an EFS file system: all nodes share it, and it outlives the cluster.
  - command -v mount.nfs4 || (sudo apt-get update && sudo apt-get install -y nfs-common)
  - sudo mkdir -p /mnt/models
  - >-
    mountpoint -q /mnt/models ||
    sudo mount -t nfs4 -o nfsvers=4.1,hard,noresvport fs-REPLACE_ME.efs.us-west-2.amazonaws.com:/ /mnt/models
  - sudo chmod 1777 /mnt/models

# The image has everything. Without these lines, Ray would install a nightly build of itself.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop  # in the head's container, so that a `ray up` that failed can be repeated
  - >-
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
