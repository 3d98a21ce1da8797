# For a host without an NVIDIA card: docker compose -f compose.yaml -f compose.cpu.yaml up
services:
  scheduler:
    deploy: !reset {}
    environment:
      CUDA_VISIBLE_DEVICES: ""
