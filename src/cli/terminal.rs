//! Talking to a person: printing, signals, times and tables.

use std::{
    io::{IsTerminal, Write},
    time::Duration,
};

use anyhow::Result;
use base::text::printable;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Unlike `println!`, this reports a closed pipe and does not panic.
pub fn print(text: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout().lock(), "{text}")?)
}

pub fn complain(message: &str) {
    writeln!(std::io::stderr().lock(), "holdfast: {}", printable(message)).ok();
}

pub fn wants_colour(stream: &impl IsTerminal) -> bool {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    stream.is_terminal() && variable("NO_COLOR").is_empty() && variable("TERM") != "dumb"
}

/// The width of standard output, if that is a terminal.
pub fn width() -> Option<usize> {
    rustix::termios::tcgetwinsize(std::io::stdout())
        .ok()
        .map(|size| size.ws_col.into())
        .filter(|width| *width > 0)
}

/// The user and group of whoever has run this through sudo, and is to own the files that it makes.
pub fn invoker() -> Option<(u32, u32)> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    id("SUDO_UID").zip(id("SUDO_GID")).filter(|_| nix::unistd::geteuid().is_root())
}

const ECHO_TIME: Duration = Duration::from_millis(100);

/// The signals that ask a program to end.
pub struct Interrupts([Signal; 3]);

impl Interrupts {
    pub fn listen() -> Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    /// timeout(1) and others signal both a process and its group, and that is one request.
    pub async fn next_request(&mut self) -> u8 {
        let signal = self.next().await;
        let echoes = async {
            loop {
                self.next().await;
            }
        };
        tokio::time::timeout(ECHO_TIME, echoes).await.ok();
        signal
    }

    /// Waits for one, and returns its number.
    pub async fn next(&mut self) -> u8 {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => 2,
            _ = terminate.recv() => 15,
            _ = hangup.recv() => 1,
        }
    }
}

/// A time in its largest whole unit.
pub fn age(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

pub fn table(rows: &[impl AsRef<[String]>]) -> String {
    let width =
        |column: usize| rows.iter().filter_map(|row| Some(row.as_ref().get(column)?.chars().count())).max();
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let line = |row: &[String]| {
        row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>()
    };
    rows.iter().map(|row| line(row.as_ref()).trim_end().to_owned()).collect::<Vec<_>>().join("\n")
}
