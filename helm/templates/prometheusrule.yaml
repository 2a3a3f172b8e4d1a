{{- $rule := .Values.prometheusRule -}}
{{- if $rule.enabled -}}
{{- $release := include "margrave.seriesSelector" . -}}
{{- $scoring := include "margrave.scoringSeriesSelector" . -}}
{{- $maxDrift := dig "maxDrift" 0.1 $rule -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "margrave.metadata" (dict "root" . "labels" $rule.labels) }}
spec:
  groups:
    - name: margrave
      rules:
        - alert: MargraveUnavailable
          expr: |
            max by (namespace, job) (margrave_ready{ {{- $release -}} }) == 0
            or absent(margrave_ready{ {{- $release -}} })
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No pod is ready.
            description: The pods are down, cannot be scraped, or have no model to load.
        - alert: MargraveErrors
          expr: |
            sum by (namespace, job) (rate(margrave_request_duration_seconds_count{ {{- $scoring }}, status=~"5.."}[5m]))
            / sum by (namespace, job) (rate(margrave_request_duration_seconds_count{ {{- $scoring -}} }[5m]))
            > {{ $rule.maxErrorShare }}
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Scoring requests are failing.
            description: {{ `"{{ $value | humanizePercentage }} get a 5xx. Add replicas for 503; the log explains each 500."` }}
        {{- /* Grouped by model, so that a high-traffic model cannot mask another's errors. Requests without a model are divided by the total. */}}
        - alert: MargraveClientErrors
          expr: |
            (
              sum by (namespace, job, model) (rate(margrave_request_duration_seconds_count{ {{- $scoring }}, model!="", status=~"4.."}[5m]))
              / sum by (namespace, job, model) (rate(margrave_request_duration_seconds_count{ {{- $scoring -}} }[5m]))
              or
              sum by (namespace, job) (rate(margrave_request_duration_seconds_count{ {{- $scoring }}, model="", status=~"4.."}[5m]))
              / sum by (namespace, job) (rate(margrave_request_duration_seconds_count{ {{- $scoring -}} }[5m]))
            ) > {{ dig "maxClientErrorShare" 0.1 $rule }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The client error rate is high.
            description: {{ `"{{ $value | humanizePercentage }} get a 4xx{{ with $labels.model }} from {{ . }}{{ end }}. Check for a changed field name, API key or model name."` }}
        - alert: MargraveSlow
          expr: |
            histogram_quantile(0.99, sum by (namespace, job, le) (
              rate(margrave_request_duration_seconds_bucket{ {{- $scoring }}, route!~".*explain", status="200"}[5m])
            )) > {{ $rule.maxP99Seconds }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Scoring requests are slow.
            description: {{ `"The p99 latency is {{ $value | humanizeDuration }}. Add CPU, or send smaller batches."` }}
        - alert: MargraveShedding
          expr: |
            sum by (namespace, job) (rate(margrave_refusals_total{ {{- $release }}, reason="overloaded"}[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Requests are being shed.
            description: The load exceeds the pods' capacity. Add replicas or CPU.
        - alert: MargraveModelFileRefused
          expr: |
            max by (namespace, job, model) (margrave_model_file_refused{ {{- $release -}} }) == 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: A model's file cannot be loaded.
            description: {{ `"Running pods keep the last valid version of {{ $labels.model }}, but new pods cannot load it. Publish a valid model or roll back."` }}
        - alert: MargraveStoreUnreachable
          expr: |
            max by (namespace, job) (margrave_store_unreachable{ {{- $release -}} }) == 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The model store is unreachable.
            description: Running pods keep their models but miss new versions and rollbacks, and new pods cannot load any model.
        - alert: MargraveVersionsDiffer
          expr: |
            count by (namespace, job, model) (
              count by (namespace, job, model, version) (margrave_model_info{ {{- $release -}} })
            ) > 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Pods serve different versions of a model.
            description: {{ `"{{ $value }} versions of {{ $labels.model }} are live. Check for a stale volume or a stuck rollout."` }}
        - alert: MargraveFarRows
          expr: |
            sum by (namespace, job, model) (rate(margrave_far_rows_total{ {{- $release -}} }[10m]))
            / sum by (namespace, job, model) (rate(margrave_rows_total{ {{- $release -}} }[10m]))
            > {{ $rule.maxFarRowShare }}
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Many rows are far from every support vector.
            description: {{ `"{{ $labels.model }} predicts {{ $value | humanizePercentage }} of rows from its bias alone. Check the units of the input features."` }}
        - alert: MargraveFeatureDrift
          expr: |
            max by (namespace, job, model, feature) (margrave_feature_drift{ {{- $release -}} }) > {{ $maxDrift }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: A feature has drifted from its training distribution.
            description: {{ `"{{ $labels.feature }} of {{ $labels.model }} has drifted by {{ $value | humanize }}. Check its unit and its source, or retrain."` }}
        - alert: MargraveDecisionDrift
          expr: |
            max by (namespace, job, model) (margrave_decision_drift{ {{- $release -}} }) > {{ $maxDrift }}
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: A model's decision values have drifted from their training distribution.
            description: {{ `"The decision values of {{ $labels.model }} have drifted by {{ $value | humanize }}. Check margrave_feature_drift."` }}
        {{- if .Values.training.enabled }}
        {{- $jobs := printf `namespace="%s", job_name=~"%s-train-[0-9a-f]+"` .Release.Namespace (include "margrave.fullname" .) }}
        - alert: MargraveTrainingFailed
          expr: |
            kube_job_failed{ {{- $jobs }}, condition="true"} == 1
            and on (job_name) topk(1, kube_job_created{ {{- $jobs -}} })
          labels: {severity: warning}
          annotations:
            summary: The latest training run failed, or its model was rejected.
            description: {{ `"The live model is unchanged. The log of the job {{ $labels.job_name }} gives the reason."` }}
        {{- end }}
{{- end }}
