# A RayJob on Kubernetes, with KubeRay 1.6 or later. It is applied with kubectl:
#   brainscale submit JOB --cluster cluster/kuberay.yaml
scheduler: kuberay
image: registry.example.org/brainscale:0.3.0   # built from cluster/Dockerfile
# image_pull_secret: registry-login
# context: my-cluster            # unset, kubectl's own
# namespace: research

nodes: 2                         # worker pods. The head is one more, without GPUs
gpus: 4                          # per pod, with one worker each
cpus: 32
memory: 200G
shared_memory: 16G               # /dev/shm, for NCCL and Ray. It counts toward memory
head_memory: 16G                 # the head plans the store, and fits the baselines
# workers: [4, 8]                # with a range, training starts on the fewest pods, and takes in the others

time: 24h                        # the job checkpoints and ends before this
wait: 30m                        # for the pods to start, before the job fails

# Each key of these Secrets becomes a variable:
#   kubectl create secret generic brainscale-s3 --from-env-file=FILE
secrets: [brainscale-s3]
# service_account: brainscale    # for workload identity, in place of secrets
volumes:                         # claim: mount point. Any other path is refused
  # recordings: /data
# fs_group: false                # unset, Kubernetes gives the volumes' files to group 1000
env:                             # never secrets
  # AWS_ENDPOINT_URL: https://s3.example.org

node_selector:                   # for the worker pods. --stage shard leaves out this and the tolerations
  # nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
labels:                          # of the RayJob
  # kueue.x-k8s.io/queue-name: research

# For InfiniBand or RoCE. Your cluster's administrator knows the names.
# resources: {rdma/hca: 1}
# annotations: {k8s.v1.cni.cncf.io/networks: rdma-net}
# capabilities: [IPC_LOCK]
# user: 0                        # capabilities take effect only for root
