# For test_monitoring.py: series that must fire exactly the listed alerts. The sample interval is one minute.
# Each case also has a ready pod, unless it sets margrave_ready.
healthy:
  expected_alerts: []
  series:
    margrave_request_duration_seconds_count{route="/predict", status="200", model="m"}: 0+1000x30
    margrave_request_duration_seconds_count{route="/predict", status="422", model="m"}: 0+50x30
    margrave_request_duration_seconds_count{route="/predict", status="401"}: 0+50x30
    margrave_request_duration_seconds_count{route="/predict", status="503"}: 0+1x30
    margrave_request_duration_seconds_count{route="/readyz", status="503"}: 0+500x30
    margrave_request_duration_seconds_bucket{route="/predict", status="200", le="0.01"}: 0+1000x30
    margrave_request_duration_seconds_bucket{route="/predict", status="200", le="+Inf"}: 0+1000x30
    margrave_refusals_total{reason="invalid"}: 0+500x30
    margrave_model_file_refused{model="m"}: 0x30
    margrave_model_info{model="m", version="1", pod="a"}: 1x30
    margrave_model_info{model="m", version="1", pod="b"}: 1x30
    margrave_rows_total{model="m"}: 0+100x30
    margrave_far_rows_total{model="m"}: 0+1x30
    margrave_store_unreachable{pod="a"}: 0x27 1x3
    margrave_feature_drift{model="m", feature="age"}: 0.05x30
    margrave_feature_drift{model="m", feature="hour"}: 0x24 0.9x6
    margrave_decision_drift{model="m"}: 0.05x30
    kube_job_created{job_name="churn-margrave-train-1"}: 100x30
    kube_job_failed{job_name="churn-margrave-train-1", condition="true"}: 1x30
    kube_job_created{job_name="churn-margrave-train-2"}: 200x30
no pod ready:
  expected_alerts: [MargraveUnavailable]
  series:
    margrave_ready{pod="a"}: 0x30
no pod exists:
  expected_alerts: [MargraveUnavailable]
  series:
    margrave_ready{pod="a"}: 1 stale
overloaded:
  expected_alerts: [MargraveErrors, MargraveShedding, MargraveSlow]
  series:
    margrave_request_duration_seconds_count{route="/v2/models/{name}/infer", status="200"}: 0+100x30
    margrave_request_duration_seconds_count{route="/v2/models/{name}/infer", status="503"}: 0+10x30
    margrave_request_duration_seconds_bucket{route="/decision", status="200", le="0.25"}: 0+90x30
    margrave_request_duration_seconds_bucket{route="/decision", status="200", le="1.0"}: 0+100x30
    margrave_request_duration_seconds_bucket{route="/decision", status="200", le="+Inf"}: 0+100x30
    margrave_refusals_total{reason="overloaded"}: 0+10x30
one pod cannot load the new file:
  expected_alerts: [MargraveModelFileRefused, MargraveVersionsDiffer]
  series:
    margrave_model_file_refused{model="m", pod="a"}: 1x30
    margrave_model_info{model="m", version="1", pod="a"}: 1x30
    margrave_model_info{model="m", version="2", pod="b"}: 1x30
wrong units:
  expected_alerts: [MargraveFarRows]
  series:
    margrave_rows_total{model="m"}: 0+100x30
    margrave_far_rows_total{model="m"}: 0+50x30
one feature drifts:
  expected_alerts: [MargraveFeatureDrift, MargraveDecisionDrift]
  series:
    margrave_feature_drift{model="m", feature="age", pod="a"}: 0.9x30
    margrave_feature_drift{model="m", feature="age", pod="b"}: 0x30
    margrave_decision_drift{model="m"}: 0.4x30
client errors on a low-traffic model:
  expected_alerts: [MargraveClientErrors]
  series:
    margrave_request_duration_seconds_count{route="/models/{name}/predict", status="200", model="busy"}: 0+1000x30
    margrave_request_duration_seconds_count{route="/v1/models/{name}:predict", status="422", model="m"}: 0+10x30
invalid API key:
  expected_alerts: [MargraveClientErrors]
  series:
    margrave_request_duration_seconds_count{route="/predict", status="200", model="m"}: 0+100x30
    margrave_request_duration_seconds_count{route="/predict", status="401"}: 0+100x30
store unreachable:
  expected_alerts: [MargraveStoreUnreachable]
  series:
    margrave_store_unreachable{pod="a"}: 1x30
latest training job failed:
  expected_alerts: [MargraveTrainingFailed]
  series:
    kube_job_created{job_name="churn-margrave-train-5f0c"}: 100x30
    kube_job_created{job_name="churn-margrave-train-29876"}: 200x30
    kube_job_failed{job_name="churn-margrave-train-29876", condition="true"}: 1x30
