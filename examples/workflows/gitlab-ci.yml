# For .gitlab-ci.yml. Add VAST_API_KEY as a masked CI/CD variable, and replace URL and COMMIT.
gpu-tests:
  image: python:3.13
  timeout: 40m
  interruptible: true
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
    - if: $CI_MERGE_REQUEST_LABELS =~ /(^|,)gpu(,|$)/
  variables:
    REMOTE_GPU_BUDGET: "1"
    REMOTE_GPU_TIMEOUT: 30m
    REMOTE_GPU_LABEL: gitlab-$CI_JOB_ID
    REMOTE_GPU_REPORT: report.json
  script:
    - pip install "git+URL@COMMIT"
    - remotegpu run --junitxml=junit.xml
  after_script:
    - remotegpu reap --label "$REMOTE_GPU_LABEL"
  cache:
    key: remotegpu
    paths: [.pytest_cache/]
    when: always
  artifacts:
    when: always
    paths: [report.json]
    reports:
      junit: junit.xml
