# An image with bpsr's daemons and bpsr-status. From the top of the sources:
#     docker build -f examples/clusters/Dockerfile -t bpsr-server .

FROM debian:bookworm-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends \
    gcc libc6-dev make autoconf automake libtool pkg-config \
    liburing-dev libevent-dev libxxhash-dev libssl-dev libjansson-dev libhwloc-dev libjemalloc-dev
COPY . /bpsr
RUN cd /bpsr && mkdir -p build-aux/m4 && autoreconf -fi && ./configure --quiet LDFLAGS=-s && \
    make -j"$(nproc)" bpsr-server bpsr-sched bpsr-status

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends \
    liburing2 libevent-core-2.1-7 libevent-extra-2.1-7 libxxhash0 libssl3 libjansson4 \
    libjemalloc2 && \
    rm -r /var/lib/apt/lists/*
COPY --from=build /bpsr/bpsr-server /bpsr/bpsr-sched /bpsr/bpsr-status /usr/local/bin/
USER 65534:65534
CMD ["bpsr-server"]
