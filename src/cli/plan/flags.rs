//! The flags of `plan`.

use std::path::PathBuf;

use chrono::TimeDelta;
use clap::{Args, builder::PossibleValuesParser};
use strum::VariantNames;

use crate::{
    cli::flags::{Output, Scope, choice, node_name},
    config::{
        duration,
        settings::{DrainBy, ReplaceFirst, Settings, parse_boolean},
        shell_images::ShellImages,
    },
    plan::risk::Risk,
};

#[derive(Debug, Args)]
pub struct Flags {
    #[command(flatten)]
    pub scope: Scope,
    /// Look at all namespaces
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Forecast a drain of this node, in all namespaces unless one is given
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    pub node: Option<String>,
    /// Read manifests instead of a cluster: a file, a directory, or - for standard input; repeatable
    #[arg(short, long = "filename", value_name = "FILE|DIRECTORY|-", conflicts_with = "node")]
    pub filenames: Vec<PathBuf>,
    /// Exit with code 3 if a workload has a risk, or the drain blocks, interrupts or takes down a workload
    #[arg(long)]
    pub fail_on_risk: bool,
    /// Leave out the risks with these IDs, separated by commas
    #[arg(long = "ignore-risk", value_name = "ID", value_delimiter = ',', ignore_case = true, value_parser = PossibleValuesParser::new(Risk::VARIANTS))]
    pub ignored_risks: Vec<String>,
    /// The output format
    #[arg(short, long, default_value = "table", value_name = "table|json", value_parser = choice::<Output>)]
    pub output: Output,
    #[command(flatten)]
    pub overrides: SettingOverrides,
}

/// The chart's values that change a forecast.
#[derive(Debug, Default, PartialEq, Args)]
#[command(next_help_heading = "Settings, instead of the installed ones or the defaults")]
pub struct SettingOverrides {
    /// The chart's drainDelay
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    drain_delay: Option<TimeDelta>,
    /// The chart's deadline
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    deadline: Option<TimeDelta>,
    /// The chart's maxDeadline
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    max_deadline: Option<TimeDelta>,
    /// The chart's drainBy
    #[arg(long, value_name = "auto|sleep", value_parser = str::parse::<DrainBy>)]
    drain_by: Option<DrainBy>,
    /// The chart's replaceFirst
    #[arg(long, value_name = "auto|true|false", value_parser = str::parse::<ReplaceFirst>)]
    replace_first: Option<ReplaceFirst>,
    /// The chart's addStartupProbe
    #[arg(long, value_name = "true|false", num_args = 0..=1, default_missing_value = "true", value_parser = parse_boolean)]
    add_startup_probe: Option<bool>,
    /// The chart's shellImages, separated by commas
    #[arg(long, value_name = "PATTERNS")]
    shell_images: Option<String>,
}

impl SettingOverrides {
    pub fn apply(&self, settings: &mut Settings) {
        settings.drain_delay = self.drain_delay.unwrap_or(settings.drain_delay);
        settings.deadline = self.deadline.unwrap_or(settings.deadline);
        settings.max_deadline = self.max_deadline.unwrap_or(settings.max_deadline);
        settings.drain_by = self.drain_by.unwrap_or(settings.drain_by);
        settings.replace_first = self.replace_first.unwrap_or(settings.replace_first);
        settings.add_startup_probe = self.add_startup_probe.unwrap_or(settings.add_startup_probe);
        if let Some(patterns) = &self.shell_images {
            settings.shell_images = ShellImages::parse(patterns);
        }
    }
}
