# One colld on each node. docs/kubernetes.md says how to use it.
apiVersion: v1
kind: Namespace
metadata:
  name: colld
  labels:
    pod-security.kubernetes.io/enforce: privileged # for the host's network, pids and folder
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: colld
  namespace: colld
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: colld
  updateStrategy:
    type: OnDelete # A restart ends the node's jobs, so you choose when.
  template:
    metadata:
      labels:
        app.kubernetes.io/name: colld
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9457"
    spec:
      hostNetwork: true # The data takes the node's own NICs.
      dnsPolicy: ClusterFirstWithHostNet
      hostPID: true # The daemon watches its clients' processes.
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 630
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists }
        - { key: amd.com/gpu, operator: Exists }
      securityContext:
        runAsUser: 7457
        runAsGroup: 7457
        fsGroup: 7457 # makes the key readable
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: own-folder
          image: colld
          command: [chown, "7457", /run/colld]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: socket, mountPath: /run/colld }
      containers:
        - name: colld
          image: colld
          command:
            - colld
            - --set=node_name=$(NODE_NAME)
            - --set=advertise=$(NODE_IP)
            - --set=key_file=/etc/colld/cluster.key
            - --set=metrics_listen=*:9457
          env:
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: NODE_IP, valueFrom: { fieldRef: { fieldPath: status.hostIP } } }
            - { name: NVIDIA_VISIBLE_DEVICES, value: all } # It sees the GPUs, and reserves none.
          ports:
            - { name: control, containerPort: 7457 }
            - { name: metrics, containerPort: 9457 }
          resources:
            requests: { cpu: "1", memory: 1Gi } # A limit on CPU would slow every job.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          readinessProbe:
            exec: { command: [colld-ctl, status] }
            timeoutSeconds: 10
          livenessProbe:
            exec: { command: [colld-ctl, status] }
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: { command: [colld-ctl, drain, --timeout, 10m] }
          volumeMounts:
            - { name: socket, mountPath: /run/colld }
            - { name: admin, mountPath: /run/colld-admin }
            - { name: key, mountPath: /etc/colld, readOnly: true }
      volumes:
        - { name: socket, hostPath: { path: /run/colld, type: DirectoryOrCreate } }
        - { name: admin, emptyDir: {} }
        - { name: key, secret: { secretName: colld-key, defaultMode: 0440 } }
