# From the top of a checkout:  docker build -f tpu_scripts/gke/Dockerfile -t IMAGE .
FROM python:3.12-slim
WORKDIR /app

# Named one by one, so that runs, data and keys in the checkout stay out of the image.
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY reasonjax reasonjax
COPY configs configs
COPY models models
COPY train train
COPY tpu_scripts tpu_scripts
RUN pip install --no-cache-dir -c constraints.txt . "jax[tpu]" "etils[epath-gcs]"

ENV REASONJAX_COORDINATOR=auto PYTHONUNBUFFERED=1
ENTRYPOINT ["reasonjax"]
