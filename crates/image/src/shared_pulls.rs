//! Lets requests for one image that come together share one pull.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use base::lock;
use model::image::{Format, Image};
use tokio::sync::watch;

use crate::DockerConfig;

/// Requests with other credentials share nothing, since each must be let in by the registry. The last is
/// whether the client is confined.
type Wish = (String, Format, Option<Arc<DockerConfig>>, bool);

type Outcome = Option<Result<Image, String>>;

/// The pulls that are under way. The channel of one that is called off closes with no outcome.
#[derive(Default)]
pub struct Pulls(Mutex<HashMap<Wish, watch::Receiver<Outcome>>>);

impl Pulls {
    /// Either the outcome of the same pull by someone else, to wait for, or the duty to give one.
    pub fn join(&self, wish: &Wish) -> Result<watch::Receiver<Outcome>, watch::Sender<Outcome>> {
        let mut pulls = lock(&self.0);
        if let Some(other) = pulls.get(wish).filter(|other| other.has_changed().is_ok()) {
            return Ok(other.clone());
        }
        let (outcome, awaited) = watch::channel(None);
        pulls.insert(wish.clone(), awaited);
        Err(outcome)
    }

    pub fn leave(&self, wish: &Wish) {
        lock(&self.0).remove(wish);
    }
}
