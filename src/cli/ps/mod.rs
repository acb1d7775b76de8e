//! `holdfast ps`.

mod filter;

use anyhow::Result;
use base::text::{clip, printable};
use filter::Filter;

use super::{
    client::Client,
    sandbox::{self, Row},
    terminal,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Include the sandboxes that have ended
    #[arg(short, long)]
    all: bool,
    /// Print only the ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Show only those with this label=KEY[=VALUE], name, id, owner, ancestor (an image), status, exited (a code) or reason
    #[arg(short, long, value_name = "KEY=VALUE")]
    filter: Vec<Filter>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub async fn run(Arguments { all, quiet, filter, json }: Arguments) -> Result<u8> {
    let with_ended = all || filter.iter().any(Filter::is_about_endings);
    let mut rows = sandbox::list(&Client::connect().await?, with_ended).await?;
    rows.retain(|row| filter::passes(&filter, row));
    if quiet {
        return rows.iter().try_for_each(|row| terminal::print(&row.id)).map(|()| 0);
    }
    terminal::print(&if json { serde_json::to_string_pretty(&rows)? } else { table(&rows) }).map(|()| 0)
}

/// Its heading, whether it is shown when no row has anything in it, and its cells.
type Column = (&'static str, bool, fn(&Row) -> Option<String>);

const COLUMNS: [Column; 11] = [
    ("ID", true, |row| Some(row.id.clone())),
    ("STATE", true, |row| Some(row.shown_state().into())),
    ("EXIT", true, |row| row.exit_code.map(|code| code.to_string())),
    ("DIAGNOSTIC", true, diagnostic),
    ("AGE", true, |row| Some(terminal::age(row.age_seconds))),
    ("ALLOCATION", false, |row| (row.allocation_id != row.id).then(|| printable(&row.allocation_id))),
    ("IMAGE", true, |row| Some(clip(&printable(&row.image), 48))),
    ("COMMAND", true, |row| Some(clip(&printable(&row.command.join(" ")), 40))),
    ("NAME", false, |row| row.name.as_deref().map(printable)),
    ("OWNER", false, |row| row.owner.as_deref().map(printable)),
    ("LABELS", false, labels),
];

fn diagnostic(row: &Row) -> Option<String> {
    let unwell = row.conditions.iter().find(|one| one.state != "HEALTHY" && row.state == "ACTIVE");
    row.verdict().map(String::from).or(unwell.map(|one| format!("{} is {}", one.capability, one.state)))
}

fn labels(row: &Row) -> Option<String> {
    let pairs = row.labels.iter().map(|(name, value)| format!("{name}={value}"));
    pairs.reduce(|all, one| format!("{all},{one}")).map(|all| clip(&printable(&all), 60))
}

fn table(rows: &[Row]) -> String {
    let is_shown = |(_, always, cell): &&Column| *always || rows.iter().any(|row| cell(row).is_some());
    let columns: Vec<_> = COLUMNS.iter().filter(is_shown).collect();
    let heading: Vec<String> = columns.iter().map(|(heading, ..)| heading.to_string()).collect();
    let cells = |row| columns.iter().map(|(_, _, cell)| cell(row).unwrap_or_else(|| "-".into())).collect();
    terminal::table(&[heading].into_iter().chain(rows.iter().map(cells)).collect::<Vec<_>>())
}
