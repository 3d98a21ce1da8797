# WORKSPACE=/path/to/workspace PREFECT_AUTH=user:password docker compose up
# The scheduler takes the host's GPUs, through NVIDIA's container toolkit. Without a card, see compose.cpu.yaml.
x-service: &service
  build:
    context: .
    args:
      TORCH_INDEX: ${TORCH_INDEX:-}
  init: true
  restart: unless-stopped

services:
  prefect:
    <<: *service
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PREFECT_HOME: /store
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_AUTH:?set PREFECT_AUTH to user:password}
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /store/ui
    ports: ["127.0.0.1:4200:4200"]
    volumes: [prefect:/store]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 60

  mlflow:
    <<: *service
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 1 --allowed-hosts mlflow:5000,127.0.0.1:5000,localhost:5000
      --backend-store-uri sqlite:////store/mlflow.db --artifacts-destination /store/artifacts
    ports: ["127.0.0.1:5000:5000"]
    volumes: [mlflow:/store]

  scheduler:
    <<: *service
    command: [rewardline, schedule, --cron, "${CRON:-0 2 * * *}", --timezone, "${TIMEZONE:-UTC}"]
    environment:
      HF_HOME: /store/huggingface
      HF_TOKEN:  # the host's, if it is set
      XDG_CACHE_HOME: /store/cache
      MLFLOW_TRACKING_URI: http://mlflow:5000
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: ${PREFECT_AUTH:?set PREFECT_AUTH to user:password}
    volumes:
      - ${WORKSPACE:?set WORKSPACE to a folder made by rewardline init}:/workspace
      - cache:/store
    depends_on:
      prefect: {condition: service_healthy}
      mlflow: {condition: service_started}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  prefect:
  mlflow:
  cache:
