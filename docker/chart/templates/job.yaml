{{- include "fedthorn.check" . }}
# A Job, since a party exits when its run is over, and any other workload would start it again.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "fedthorn.job" . }}
  labels:
    {{- include "fedthorn.labels" . | nindent 4 }}
spec:
  backoffLimit: {{ .Values.restarts | int }}
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob # bad input, or a refusal by the server
        onExitCodes: {operator: In, values: [2]}
  template:
    {{- include "fedthorn.pod" . | nindent 4 }}
