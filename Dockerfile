# Meets SageMaker's contract: `docker run IMAGE serve` serves /opt/ml/model on port 8080, as
# DJL Serving would. docs/djl.md says what has and has not been run.
FROM python:3.11-bookworm AS build
COPY pyproject.toml CMakeLists.txt README.md LICENSE /source/
COPY csrc /source/csrc
COPY src /source/src
RUN python -m venv /opt/headstart && /opt/headstart/bin/pip install --no-cache-dir '/source[s3]'

FROM python:3.11-slim-bookworm
COPY --from=build /opt/headstart /opt/headstart
RUN ln -s /opt/headstart/bin/headstart /usr/local/bin/ && mkdir -p /opt/ml/model
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
# SERVING_ENGINE makes a folder without serving.properties a DJL deployment too. SageMaker mounts
# the model read-only, so downloads go to /tmp.
ENV HEADSTART_MODEL=/opt/ml/model \
    HEADSTART_HOST=0.0.0.0 \
    SERVING_ENGINE=Python \
    HF_HOME=/tmp/huggingface
EXPOSE 8080
ENTRYPOINT ["headstart"]
CMD ["serve"]
