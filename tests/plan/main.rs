//! `plan -f`, which needs no cluster.

mod files;
mod forecasts;
mod workloads;

use std::{
    io::Write,
    process::{Command, Stdio},
};

use serde_json::Value;

struct Run {
    exit_code: i32,
    stdout: String,
    stderr: String,
}

/// Runs `plan` without a kubeconfig.
fn run_plan(args: &[&str], stdin: impl AsRef<[u8]>) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gracedelete"));
    command.arg("plan").args(args).env("KUBECONFIG", "/dev/null");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // The write fails if the process rejects its input before the end.
    let _ = child.stdin.take().unwrap().write_all(stdin.as_ref());
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Run { exit_code: output.status.code().unwrap(), stdout, stderr }
}

#[track_caller]
fn plan_bytes(manifests: impl AsRef<[u8]>, args: &[&str]) -> Value {
    let run = run_plan(&[&["-f", "-", "-o", "json"], args].concat(), manifests);
    assert_eq!(run.exit_code, 0, "{}", run.stderr);
    serde_json::from_str(&run.stdout).unwrap()
}

#[track_caller]
fn plan_objects(objects: &[Value], args: &[&str]) -> Value {
    plan_bytes(Value::from(objects).to_string(), args)
}
