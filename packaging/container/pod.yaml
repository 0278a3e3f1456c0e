# A pod that uses its node's colld: two ranks time an allreduce, and check the results.
apiVersion: v1
kind: Pod
metadata:
  name: colld-bench
  namespace: colld
spec:
  restartPolicy: Never
  securityContext:
    runAsUser: 1000 # colld tells users apart by this
  containers:
    - name: ranks
      image: colld
      command: [colld-bench, allreduce, -n, "2", --sizes, "1K,1M"]
      env:
        - { name: COLL_JOB_ID, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
      volumeMounts:
        - { name: colld, mountPath: /run/colld, readOnly: true }
  volumes:
    - { name: colld, hostPath: { path: /run/colld, type: Directory } }
