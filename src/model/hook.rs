//! A container's preStop hook, and the sleep that it starts with.

use serde::{Deserialize, Serialize};

const SHELLS: [&str; 6] = ["sh", "bash", "ash", "dash", "ksh", "zsh"];
/// Programs that only run the rest of their command line.
const LAUNCHERS: [&str; 4] = ["busybox", "env", "exec", "toybox"];
/// Shell commands that have no effect after a sleep.
const NO_OP_COMMANDS: [&str; 5] = ["", "true", ":", "exit", "exit 0"];
/// A longer script counts as more than a sleep, which bounds the annotation that records replaced hooks.
const MAX_SLEEP_SCRIPT_LENGTH: usize = 512;
/// `$0` of the wrapper's shell.
const WRAPPER_NAME: &str = "gracedelete";
const WRAPPER_SCRIPT_SUFFIX: &str = "; exec \"$@\"";

/// A preStop handler. It serializes as the API's `LifecycleHandler`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PreStop {
    Sleep {
        seconds: i64,
    },
    Exec {
        command: Vec<String>,
    },
    HttpGet {
        path: String,
        port: u16,
    },
    /// `preStop: {}`, which the API server rejects.
    #[serde(skip)]
    Empty,
    /// A handler that is not decoded, and so is never rewritten.
    #[serde(skip)]
    Other,
}

/// The sleep that a hook starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeadingSleep {
    pub seconds: i64,
    /// The hook does nothing else.
    pub is_whole_hook: bool,
}

impl PreStop {
    pub fn get_leading_sleep(&self) -> Option<LeadingSleep> {
        match self {
            Self::Sleep { seconds } => Some(LeadingSleep { seconds: (*seconds).max(0), is_whole_hook: true }),
            Self::Exec { command } => parse_command_sleep(command),
            Self::HttpGet { .. } | Self::Empty | Self::Other => None,
        }
    }

    /// A hook that runs `command` after `offset` seconds. `command` is passed as arguments, so the shell never parses it.
    pub fn wrap_command(shell: &[String], offset: i64, command: &[String]) -> Self {
        let wrapper = ["-c".to_owned(), format!("sleep {offset}{WRAPPER_SCRIPT_SUFFIX}"), WRAPPER_NAME.to_owned()];
        Self::Exec { command: [shell, &wrapper, command].concat() }
    }

    /// The inverse of [`Self::wrap_command`]: the offset and the original hook.
    pub fn unwrap_command(&self) -> Option<(i64, Self)> {
        let Self::Exec { command } = self else { return None };
        split_wrapper(command).map(|(offset, command)| (offset, Self::Exec { command: command.to_vec() }))
    }
}

/// The words at the start of `command` that run a shell, such as `/bin/sh` or `/usr/bin/env bash`.
pub fn find_shell<S: AsRef<str>>(command: &[S]) -> Option<&[S]> {
    let shell_index = count_launchers(command);
    SHELLS.contains(&get_program_name(command.get(shell_index)?.as_ref())).then(|| command.get(..=shell_index))?
}

fn get_program_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn count_launchers<S: AsRef<str>>(words: &[S]) -> usize {
    words.iter().take_while(|word| LAUNCHERS.contains(&get_program_name(word.as_ref()))).count()
}

fn split_wrapper(command: &[String]) -> Option<(i64, &[String])> {
    let [flag, script, name, original @ ..] = command.get(find_shell(command)?.len()..)? else { return None };
    let offset: u32 = script.strip_prefix("sleep ")?.strip_suffix(WRAPPER_SCRIPT_SUFFIX)?.parse().ok()?;
    (flag == "-c" && name == WRAPPER_NAME).then_some((offset.into(), original))
}

fn parse_command_sleep(command: &[String]) -> Option<LeadingSleep> {
    if let Some((offset, original)) = split_wrapper(command) {
        let seconds = parse_command_sleep(original).map_or(0, |sleep| sleep.seconds).saturating_add(offset);
        return Some(LeadingSleep { seconds, is_whole_hook: false });
    }
    let (seconds, is_whole_hook) = match find_shell(command) {
        Some(shell) => {
            let is_script_flag =
                |word: &&String| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
            let mut from_flag = command.iter().skip(shell.len()).skip_while(|word| !is_script_flag(word));
            parse_script_sleep(from_flag.nth(1)?)?
        }
        None => (parse_sleep(command)?, true),
    };
    // A native sleep that replaces the hook must not be shorter, and a sleep that stays must not be overestimated.
    let seconds = if is_whole_hook { seconds.ceil() } else { seconds.floor() };
    Some(LeadingSleep { seconds: seconds as i64, is_whole_hook })
}

/// The length of the script's first command if that is a foreground sleep, and whether the script does nothing else.
fn parse_script_sleep(script: &str) -> Option<(f64, bool)> {
    let is_comment = |line: &str| line.is_empty() || line.starts_with('#');
    let mut lines = script.lines().map(str::trim).filter(|line| !is_comment(line));
    let line = lines.next()?;
    let line = line.split_once(" #").map_or(line, |(code, _)| code);
    let (first_command, rest) = line.split_at(line.find([';', '&', '|']).unwrap_or(line.len()));
    let is_concurrent = rest.starts_with(['&', '|']) && !rest.starts_with("&&") && !rest.starts_with("||");
    let words: Vec<_> = first_command.split_whitespace().take(16).collect();
    let seconds = parse_sleep(&words).filter(|_| !is_concurrent)?;
    let mut later_commands = rest.split([';', '&', '|']).chain(lines).map(str::trim);
    let is_whole_script =
        script.len() <= MAX_SLEEP_SCRIPT_LENGTH && later_commands.all(|command| NO_OP_COMMANDS.contains(&command));
    Some((seconds, is_whole_script))
}

/// The seconds that `words` sleep for, if they run `sleep` with constant operands.
fn parse_sleep<S: AsRef<str>>(words: &[S]) -> Option<f64> {
    let [program, operands @ ..] = words.get(count_launchers(words)..)? else { return None };
    let is_sleep = get_program_name(program.as_ref()) == "sleep" && !operands.is_empty();
    is_sleep.then(|| operands.iter().map(|operand| parse_sleep_operand(operand.as_ref())).sum())?
}

fn parse_sleep_operand(operand: &str) -> Option<f64> {
    let operand = operand.trim().trim_matches(['"', '\'']);
    let units = [('s', 1.0), ('m', 60.0), ('h', 3600.0), ('d', 86_400.0)];
    let with_unit = units.iter().find_map(|(suffix, unit)| Some((operand.strip_suffix(*suffix)?, *unit)));
    let (number, unit) = with_unit.unwrap_or((operand, 1.0));
    Some(number.parse::<f64>().ok()? * unit).filter(|seconds| *seconds >= 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHELL_PREFIXES: [&[&str]; 4] =
        [&["sh", "-c"], &["/bin/bash", "-ec"], &["/usr/bin/env", "bash", "-e", "-c"], &["/bin/busybox", "sh", "-c"]];

    fn to_strings(words: &[&str]) -> Vec<String> {
        words.iter().map(|word| word.to_string()).collect()
    }

    fn parse_exec(command: &[&str]) -> Option<(i64, bool)> {
        let sleep = PreStop::Exec { command: to_strings(command) }.get_leading_sleep()?;
        Some((sleep.seconds, sleep.is_whole_hook))
    }

    #[test]
    fn script_sleep_is_recognized_in_its_usual_spellings() {
        for (script, is_whole_hook) in [
            ("sleep 60", true),
            (" /bin/sleep 60\n", true),
            ("sleep 1m", true),
            ("sleep 0.5m 30s;", true),
            ("exec sleep 60s", true),
            ("busybox sleep 59.5 || true", true),
            ("sleep 60; exit 0", true),
            ("#!/bin/sh\r\n\r\nsleep 60 # for the balancer\r\n", true),
            ("sleep \"60\"; nginx -s quit", false),
            ("sleep 60.5 && kill -SIGTERM $(pidof vault)", false),
            ("sleep 60 # for the balancer\nnginx -s quit", false),
            ("sleep 60; exit 1", false),
        ] {
            for prefix in SHELL_PREFIXES {
                assert_eq!(parse_exec(&[prefix, &[script]].concat()), Some((60, is_whole_hook)), "{prefix:?} {script}");
            }
        }
    }

    #[test]
    fn sleep_command_is_recognized_without_a_shell() {
        for command in [&["sleep", "60"][..], &["/usr/bin/sleep", "60s"], &["busybox", "sleep", "60"]] {
            assert_eq!(parse_exec(command), Some((60, true)), "{command:?}");
        }
    }

    #[test]
    fn command_before_or_concurrent_with_a_sleep_is_no_leading_sleep() {
        for script in ["nginx -s quit; sleep 60", "sleep 60 & kill 1", "sleep 60 | kill 1", "sleep $T", "sleep -1", ""]
        {
            assert_eq!(parse_exec(&["sh", "-c", script]), None, "{script}");
        }
        for command in [&[][..], &["sleep"], &["sh", "-c"], &["sh", "sleep 60"], &["/nosleep", "60"], &["sleep 60"]] {
            assert_eq!(parse_exec(command), None, "{command:?}");
        }
    }

    #[test]
    fn wrapper_round_trips_and_adds_its_offset_to_the_leading_sleep() {
        let command = to_strings(&["sh", "-c", "sleep 3 && revoke \"$(id)\""]);
        let wrapped = PreStop::wrap_command(&to_strings(&["/usr/bin/env", "bash"]), 15, &command);
        assert_eq!(wrapped.get_leading_sleep(), Some(LeadingSleep { seconds: 18, is_whole_hook: false }));
        assert_eq!(wrapped.unwrap_command(), Some((15, PreStop::Exec { command: command.clone() })));
        assert_eq!(PreStop::Exec { command }.unwrap_command(), None);
    }
}
