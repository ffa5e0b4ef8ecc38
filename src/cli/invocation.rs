//! Reads the command line, under the binary's own name or as a kubectl plugin.

use std::{env, ffi::OsString, io::Write, path::Path};

use clap::{Command, CommandFactory, FromArgMatches};

use super::flags::Cli;
use crate::cluster::NAME;

/// kubectl runs the program of this name for `kubectl gracedelete`.
const PLUGIN: &str = "kubectl-gracedelete";
/// The commands that only the chart runs.
const SERVERS: [&str; 4] = ["webhook", "controller", "wait", "pre-stop"];

/// Ends the process after a usage error, `--help` or `--version`.
pub fn parse() -> Cli {
    let (command, mut words) = (command(), env::args_os().collect::<Vec<_>>());
    if let Some(at) = position_of_command(&command, &words) {
        words[1..=at].rotate_right(1);
    }
    Cli::from_arg_matches(&command.get_matches_from(words)).unwrap_or_else(|error| error.exit())
}

pub fn print_completions(shell: clap_complete::Shell) -> std::io::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), if is_plugin() { PLUGIN } else { NAME }, &mut script);
    std::io::stdout().write_all(&script)
}

fn is_plugin() -> bool {
    env::args_os().next().is_some_and(|program| Path::new(&program).file_stem() == Some(PLUGIN.as_ref()))
}

fn command() -> Command {
    if !is_plugin() {
        return Cli::command();
    }
    let hide = |command: Command, name| command.mut_subcommand(name, |server| server.hide(true));
    SERVERS.into_iter().fold(Cli::command().bin_name(format!("kubectl {NAME}")), hide)
}

/// kubectl takes any flag before the command, as in `-n shop status`, and clap only global ones.
fn position_of_command(command: &Command, words: &[OsString]) -> Option<usize> {
    let flags = || command.get_subcommands().chain([command]).flat_map(Command::get_arguments);
    let mut at = 1;
    loop {
        let word = words.get(at)?.to_str()?;
        if !word.starts_with('-') {
            return command.find_subcommand(word).map(|_| at);
        }
        let is_named = |flag: &&clap::Arg| match word.strip_prefix("--") {
            Some(long) => flag.get_long() == Some(long),
            None => flag.get_short().is_some_and(|short| word == format!("-{short}")),
        };
        at += 1 + usize::from(flags().find(is_named).is_some_and(|flag| flag.get_action().takes_values()));
    }
}
