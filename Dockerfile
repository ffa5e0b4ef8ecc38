FROM rust:1.100 AS build
WORKDIR /src
COPY . .
RUN cargo build-static && cp target/release/gracedelete /gracedelete

FROM scratch
COPY --from=build /gracedelete /usr/local/bin/gracedelete
# The sidecar's preStop hook runs `gracedelete` by name.
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/gracedelete"]
