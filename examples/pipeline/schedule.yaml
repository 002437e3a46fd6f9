# Runs pipeline.yaml, which render.sh writes, every night: az ml schedule create -f schedule.yaml
# Azure ML ignores the day of the month and the month. Each step has its timeout in pipeline.template.yaml.
name: rain-nightly
trigger:
  type: cron
  expression: "30 2 * * *"
  time_zone: UTC
create_job: ./pipeline.yaml
