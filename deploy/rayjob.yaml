# A sweep on KubeRay 1.5.1 or newer. docs/cluster.md says what to fill in. It has never been run.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: falcon}
spec:
  entrypoint: sweeper run falcon-7b-ground-truth --strategy fast --out s3://BUCKET/falcon
  # KubeRay builds a new cluster for each retry, and cannot tell bad input from a lost head.
  # The driver itself replaces lost workers.
  backoffLimit: 0
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2}
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: sweeper  # it writes to the bucket
          containers:
            - name: head
              image: &image REGISTRY/sweeper:TAG
              env: [{name: AWS_REGION, value: us-west-2}]  # the bucket's
              volumeMounts: &mounts [{name: models, mountPath: /models}]
              resources: {limits: {cpu: 4, memory: 16Gi}}
          securityContext: &owner {fsGroup: 100}  # the group of the image's user
          volumes: &volumes [{name: models, persistentVolumeClaim: {claimName: models}}]
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                volumeMounts: *mounts
                resources: {limits: {cpu: 4, memory: 48Gi, nvidia.com/gpu: 1}}
            securityContext: *owner
            volumes: *volumes
