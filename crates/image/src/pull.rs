//! From a name in a registry to a cached image, with as few requests as will do.

use anyhow::{Context, Result, anyhow, bail};
use model::image::{Image, digest::Digest};
use oci_spec::distribution::Reference;
use tokio::runtime::Handle;

use crate::{
    Hold, Images, Import,
    allowance::OverLimit,
    manifest, names,
    registry::{Access, Place, Puller, Registry, Unreachable},
};

impl Images {
    /// Requests for one name that come together share one look-up and one download.
    pub(super) fn pull(&self, name: &Reference, import: Import<'_>) -> Result<(Image, Hold)> {
        let (requester, cancelled) = (import.requester, &import.progress.cancelled);
        let wish = (name.whole(), import.format, requester.credentials.clone(), requester.is_confined);
        let outcome = loop {
            let mut other = match self.pulls.join(&wish) {
                Ok(other) => other,
                Err(outcome) => break outcome,
            };
            let waited =
                Handle::current().block_on(cancelled.run_until_cancelled(other.wait_for(Option::is_some)));
            match waited.context("the import was called off")?.ok().and_then(|outcome| outcome.clone()) {
                Some(Err(cause)) => bail!(cause),
                Some(Ok(image)) if let Some(hold) = self.cache.hold(&image) => return Ok((image, hold)),
                _ => {}
            }
        };
        let pulled = self.pull_alone(name, import);
        self.pulls.leave(&wish);
        if pulled.is_ok() || !cancelled.is_cancelled() {
            let told = pulled.as_ref().map(|(image, _)| image.clone()).map_err(|error| format!("{error:#}"));
            outcome.send_replace(Some(told));
        }
        pulled
    }

    /// A digest that is cached needs no registry. A tag is looked up each time, and its last
    /// meaning serves only while the registry is out of order. Neither holds for a confined client and a private image.
    fn pull_alone(&self, name: &Reference, import: Import<'_>) -> Result<(Image, Hold)> {
        let last = self.names.get(&name.whole())?;
        let top_digest = last.as_ref().and_then(|last| last.top_digest.clone());
        let must_ask = import.requester.is_confined && last.as_ref().is_some_and(|last| last.is_private);
        let last = last.map(|resolved| self.cache.as_kept(Image { format: import.format, ..resolved.image }));
        let mut last = last.and_then(|image| self.cache.hold(&image).map(|hold| (image, hold)));
        if let Some(cached) = last.take_if(|_| name.digest().is_some() && !must_ask) {
            return Ok(cached);
        }
        let settings = &self.config.images;
        let puller = Puller {
            settings,
            access: Access::Pull,
            credentials: import.requester.credentials.as_deref(),
            grants: &self.grants,
            deadline: tokio::time::Instant::now() + settings.pull_timeout,
            cancelled: &import.progress.cancelled,
        };
        let known = top_digest.as_deref().filter(|_| last.is_some());
        let pull_from = |place, has_fallback| {
            let registry = Registry::new(place, puller, has_fallback)?;
            let pulled = self.pull_if_changed(&registry, name, known, import);
            pulled.map_err(|error| registry.outage_behind(error))
        };
        let or_last = |new: Option<_>, last: Option<_>| new.or(last).context("its cached image has gone");
        let mut passed_over = Vec::new();
        for mirror in Place::mirrors(name, settings) {
            let host = mirror.host.clone();
            match pull_from(mirror, true) {
                Err(error) if !error.is::<OverLimit>() && !puller.cancelled.is_cancelled() => {
                    tracing::warn!("the mirror {host} did not give {name}: {error:#}");
                    passed_over.push(format!("the mirror {host}: {error:#}; "));
                }
                pulled => return or_last(pulled?, last),
            }
        }
        match pull_from(Place::origin(name), last.is_some() && !must_ask) {
            Ok(new) => or_last(new, last),
            Err(error)
                if error.is::<Unreachable>()
                    && !must_ask
                    && let Some(cached) = last =>
            {
                tracing::warn!("using the cached {name}: {error:#}");
                Ok(cached)
            }
            Err(error) if passed_over.is_empty() => Err(error),
            Err(error) => Err(anyhow!(error).context(passed_over.concat() + name.registry())),
        }
    }

    /// `None` if the name still stands for the manifest or index that has the digest `known`.
    fn pull_if_changed(
        &self,
        registry: &Registry<'_>,
        name: &Reference,
        known: Option<&str>,
        import: Import<'_>,
    ) -> Result<Option<(Image, Hold)>> {
        if known.is_some() && registry.look_up(name)?.as_deref() == known {
            return Ok(None);
        }
        let top = registry.top(name)?;
        let top_digest = Digest::of(&top).to_string();
        if known == Some(&top_digest) {
            return Ok(None);
        }
        let (image, hold) = self.assemble(registry, &manifest::from_manifest(registry, top)?, import)?;
        let (top_digest, is_private) = (Some(top_digest), import.requester.credentials.is_some());
        let name = names::Resolved { reference: name.whole(), image: image.clone(), top_digest, is_private };
        names::remember(&*self.names, &name)?;
        Ok(Some((image, hold)))
    }
}
