//! What has happened to the users' sandboxes since the agent started, for the metrics and the log.
//! Every label is a fixed word.

use crate::{lifecycle::News, pool::Miss};
use base::text::{printable, without_quotations};
use model::sandbox::Record;
use prometheus_client::metrics::{
    counter::Counter,
    family::Family,
    histogram::{Histogram, exponential_buckets},
};
use std::collections::BTreeMap;
use strum::VariantNames;

/// By one label.
pub type ByLabel = Family<[(&'static str, &'static str); 1], Counter>;

pub struct Counters {
    /// Seconds from admission until the workload runs.
    pub starts: Histogram,
    pub endings: ByLabel,
    pub end_reasons: ByLabel,
    pub refusals: ByLabel,
    pub imports: ByLabel,
    pub images_collected: Counter,
    pub repairs: Counter,
    pub warm_starts: Counter,
    misses: [Counter; Miss::VARIANTS.len()],
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            starts: Histogram::new(exponential_buckets(0.05, 2.0, 11)),
            endings: Family::default(),
            end_reasons: Family::default(),
            refusals: Family::default(),
            imports: Family::default(),
            images_collected: Counter::default(),
            repairs: Counter::default(),
            warm_starts: Counter::default(),
            misses: Default::default(),
        }
    }
}

impl Counters {
    /// How many sandboxes have started cold, for every reason that there is.
    pub fn misses(&self) -> BTreeMap<String, u64> {
        Miss::VARIANTS.iter().map(ToString::to_string).zip(self.misses.iter().map(Counter::get)).collect()
    }

    pub(crate) fn note_miss(&self, miss: Miss) {
        self.misses[miss as usize].inc();
    }

    pub(crate) fn note(&self, record: &Record, news: &News) {
        let sandbox = &record.id;
        match news {
            News::Stuck(fault) => tracing::error!(sandbox, "cannot clean up sandbox {sandbox}: {fault}"),
            _ if !record.is_listed() => {}
            News::Running(took) => {
                took.inspect(|took| self.starts.observe(took.as_secs_f64()));
                let image = record.environment().map(|one| printable(&one.reference)).unwrap_or_default();
                tracing::info!(sandbox, image, "{} is running {image}", record.title());
            }
            News::Lost(loss) => {
                let capability = loss.capability.name();
                tracing::error!(
                    sandbox,
                    capability,
                    "stopping sandbox {sandbox}, which has lost {capability}: {}",
                    loss.seen
                );
            }
            News::Ended(ending) => {
                let diagnostic: Option<&'static str> = ending.diagnostic.map(Into::into);
                // What is quoted there comes from the command, which may hold a secret.
                let how =
                    diagnostic.map_or_else(|| "it succeeded".into(), |_| without_quotations(&ending.message));
                tracing::info!(
                    sandbox,
                    exit_code = ending.exit_code,
                    diagnostic,
                    "{} has ended: {how}",
                    record.title()
                );
                self.endings.get_or_create(&[("diagnostic", diagnostic.unwrap_or("NONE"))]).inc();
                ending
                    .reason
                    .map(|reason| self.end_reasons.get_or_create(&[("reason", reason.into())]).inc());
            }
        }
    }
}
