//! Why a task that is tried again and again is failing, while it is. The log is told once.

use std::{sync::Mutex, time::SystemTime};

use crate::{lock, text::one_line};

/// How a task's attempts have gone.
#[derive(Clone, Copy, Default)]
pub struct History {
    pub last_success: Option<SystemTime>,
    pub last_failure: Option<SystemTime>,
    pub failures_in_a_row: u32,
}

pub struct LastError {
    task: &'static str,
    is_routine: bool,
    cause: Mutex<Option<String>>,
    history: Mutex<History>,
}

impl LastError {
    /// Each new cause is a warning.
    pub fn new(task: &'static str) -> Self {
        Self { task, is_routine: false, cause: Mutex::default(), history: Mutex::default() }
    }

    /// For a task that fails in the ordinary course of things. Only the first of a run of failures is logged.
    pub fn routine(task: &'static str) -> Self {
        Self { is_routine: true, ..Self::new(task) }
    }

    pub fn cause(&self) -> Option<String> {
        lock(&self.cause).clone()
    }

    pub fn history(&self) -> History {
        *lock(&self.history)
    }

    /// As a sentence.
    pub fn warning(&self) -> Option<String> {
        self.cause().map(|cause| format!("cannot {}: {cause}", self.task))
    }

    pub fn note(&self, error: Option<impl std::fmt::Display>) {
        let cause = error.map(|error| one_line(&format!("{error:#}")));
        let (mut history, now) = (lock(&self.history), Some(SystemTime::now()));
        *history = match cause {
            Some(_) => History {
                last_failure: now,
                failures_in_a_row: history.failures_in_a_row.saturating_add(1),
                ..*history
            },
            None => History { last_success: now, failures_in_a_row: 0, ..*history },
        };
        drop(history);
        let before = std::mem::replace(&mut *lock(&self.cause), cause.clone());
        match cause {
            _ if cause == before => {}
            Some(cause) if self.is_routine && before.is_none() => {
                tracing::info!("cannot {} now: {cause}", self.task)
            }
            _ if self.is_routine => {}
            Some(cause) => tracing::warn!("cannot {}: {cause}", self.task),
            None => tracing::info!("the node can {} again", self.task),
        }
    }
}
