# A Dataflow worker with Rondine's dependencies, for --sdk_container_image. Rondine itself arrives
# with each job. Keep the Python and Beam versions equal to those that launch the job.
FROM apache/beam_python3.11_sdk:2.78.0

COPY . /opt/rondine
RUN cd /opt/rondine \
    && pip install --no-cache-dir -c constraints.txt $(python -m beam_pipelines.runners.wheel)
