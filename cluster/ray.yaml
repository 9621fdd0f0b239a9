# A Ray cluster that is already running. docs/clusters.md says how to start one.
#   brainscale submit JOB --cluster cluster/ray.yaml
# The cluster's token comes from RAY_AUTH_TOKEN or ~/.ray/auth_token, and the nodes have their own credentials.
scheduler: ray
address: http://127.0.0.1:8265   # the head's dashboard, here through `ssh -L 8265:127.0.0.1:8265 HEAD`

workers: [1, 8]                  # a count, or a range: training goes on with the nodes that are left
# device: cuda                   # unset, the job's. auto takes GPUs only if the cluster has some at the start
# time: 24h                      # the job checkpoints and ends before this
wait: 10m                        # for missing nodes, before the job fails

send_code: true                  # this checkout of brainscale. The nodes need only its dependencies
shared:                          # folders that every node mounts. Any other path is refused
  # - /mnt/lab
env:                             # never secrets
  # AWS_ENDPOINT_URL: https://s3.example.org
