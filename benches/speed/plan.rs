//! `plan -f` on many workloads. It needs no control plane.

use std::{fs, process::Command, time::Instant};

const RUN_COUNT: usize = 5;
/// The unit of the CPU times in `/proc`.
const TICKS_PER_SECOND: f64 = 100.0;

/// A Deployment with its Service and its budget, as a typical chart renders them. `NAME` is replaced.
const WORKLOAD: &str = r#"---
# Source: shop/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: NAME
  labels:
    app.kubernetes.io/name: NAME
    app.kubernetes.io/instance: shop
    app.kubernetes.io/managed-by: Helm
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: NAME
      app.kubernetes.io/instance: shop
  template:
    metadata:
      labels:
        app.kubernetes.io/name: NAME
        app.kubernetes.io/instance: shop
    spec:
      serviceAccountName: NAME
      containers:
        - name: server
          image: "registry.example/shop/NAME:1.4.2"
          ports:
            - name: http
              containerPort: 8080
          env:
            - name: LOG_LEVEL
              value: "info"
          readinessProbe:
            httpGet:
              path: /ready
              port: http
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            limits:
              memory: 256Mi
---
# Source: shop/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: NAME
spec:
  selector:
    app.kubernetes.io/name: NAME
    app.kubernetes.io/instance: shop
  ports:
    - name: http
      port: 80
      targetPort: http
---
# Source: shop/templates/pdb.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: NAME
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: NAME
"#;

pub fn run() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("workloads.yaml");
    for workload_count in [1000, 10_000, 40_000] {
        // Every second workload has a risk. They share one namespace, where selectors cost the most.
        let probe_keys = ["readinessProbe", "livenessProbe"].iter().cycle();
        let render = |(index, key): (usize, &&str)| {
            WORKLOAD.replace("NAME", &format!("app-{index}")).replace("readinessProbe", key)
        };
        let manifests: String = probe_keys.take(workload_count).enumerate().map(render).collect();
        fs::write(&path, &manifests).unwrap();
        let measure = |_| {
            let (start, cpu_seconds_before) = (Instant::now(), get_child_cpu_seconds());
            let output =
                Command::new(env!("CARGO_BIN_EXE_gracedelete")).args(["plan", "-f"]).arg(&path).output().unwrap();
            let seconds = [start.elapsed().as_secs_f64(), get_child_cpu_seconds() - cpu_seconds_before];
            let summary = format!("{workload_count} workloads, {} at risk.", workload_count / 2);
            assert!(String::from_utf8_lossy(&output.stdout).contains(&summary));
            seconds
        };
        let samples: Vec<_> = (0..RUN_COUNT).map(measure).collect();
        let [wall_seconds, cpu_seconds] = [0, 1].map(|index| {
            let mut seconds: Vec<_> = samples.iter().map(|sample| sample[index]).collect();
            seconds.sort_by(f64::total_cmp);
            seconds[RUN_COUNT / 2]
        });
        let mebibytes = manifests.len() as f64 / f64::from(1 << 20);
        println!(
            "  {workload_count} workloads in {mebibytes:.1} MiB: {wall_seconds:.2} s, {cpu_seconds:.2} s of CPU (medians of {RUN_COUNT})"
        );
    }
}

/// The user and system time of the child processes that have been waited for.
fn get_child_cpu_seconds() -> f64 {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let fields_after_name = stat.rsplit_once(')').unwrap().1.split_whitespace();
    fields_after_name.skip(13).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_PER_SECOND
}
