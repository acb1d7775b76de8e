//! Answering a registry's challenge. A host is only ever given its own login.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::{RequestBuilder, Url};
use serde::Deserialize;

use super::{
    Place,
    grants::{Applicant, Authorization, Challenge, Grant, Scope},
    login::{self, Login},
    session::{Access, MAX_REPLY_BYTES, Session},
};

/// What the distribution specification assumes of a token that does not say.
const DEFAULT_TOKEN_SECONDS: u64 = 60;
const MAX_TOKEN_SECONDS: u64 = 3600;

fn scope(url: &Url, place: &Place) -> Scope {
    (url.origin().ascii_serialization(), place.repository.clone())
}

impl Session<'_> {
    /// What to send with a request for `url`, if its host has challenged this pull or an earlier one.
    pub(super) fn grant_for(&self, url: &Url) -> Option<Arc<Grant>> {
        let place = self.place_at(url)?;
        let scope = scope(url, &place);
        self.grants.get(&scope).or_else(|| {
            let (earlier, applicant) = (self.puller.grants.get(&scope)?, self.applicant(url, &place).ok()?);
            if earlier.serves(&applicant) {
                self.grants.put(scope, earlier.clone());
                return Some(earlier);
            }
            // If this fails, the registry is asked afresh, and the failure is told then.
            self.puller.grants.forget(&scope);
            self.answer(url, &place, earlier.challenge.clone(), applicant).ok()
        })
    }

    pub(super) fn applicant(&self, url: &Url, place: &Place) -> Result<Applicant> {
        let (host, settings) = (place.host.clone(), self.puller.settings);
        if url.scheme() != "https" && !self.puller.may_be_plain(&host) {
            return Ok(Applicant { host, login: None, is_given: false });
        }
        let given = self.puller.credentials.map(|given| given.stored(place)).transpose()?.flatten();
        let is_given = given.is_some();
        let only_given = is_given || self.puller.access == Access::Push { with_the_nodes_logins: false };
        let login = if only_given { given } else { login::find(place, settings.auth_file.as_deref())? };
        Ok(Applicant { host, login, is_given })
    }

    pub(super) fn answer(
        &self,
        url: &Url,
        place: &Place,
        challenge: Challenge,
        applicant: Applicant,
    ) -> Result<Arc<Grant>> {
        let (authorization, expires) = match (&challenge, applicant.login.clone()) {
            (_, Some(Login::Token(token))) => (Authorization::Bearer(token), None),
            (Challenge::Basic, Some(Login::Password(user, password))) => {
                (Authorization::Basic(user, password), None)
            }
            (Challenge::Basic, _) => return Err(self.denied(&applicant, None)),
            (Challenge::Bearer { realm, service }, login) => {
                let realm = realm.clone().context("the registry names no token service")?;
                ensure!(
                    realm.scheme() == "https" || url.scheme() == "http",
                    "the registry's token service does not use HTTPS"
                );
                let actions = if self.puller.access == Access::Pull { "pull" } else { "pull,push" };
                let mut fields = vec![("scope", format!("repository:{}:{actions}", place.repository))];
                fields.extend(service.clone().map(|service| ("service", service)));
                let request = self.token_request(realm, fields, login);
                let (token, expires) = self.fetch_token(request, &applicant).context("its token service")?;
                (Authorization::Bearer(token), Some(expires))
            }
        };
        let grant = Arc::new(Grant { challenge, applicant, authorization, expires });
        [&self.grants, self.puller.grants].iter().for_each(|all| all.put(scope(url, place), grant.clone()));
        Ok(grant)
    }

    fn token_request(
        &self,
        realm: Url,
        mut fields: Vec<(&str, String)>,
        login: Option<Login>,
    ) -> RequestBuilder {
        match login {
            Some(Login::Refresh(token)) => {
                let grant =
                    [("grant_type", "refresh_token"), ("client_id", "holdfast"), ("refresh_token", &token)];
                fields.extend(grant.map(|(name, value)| (name, value.to_owned())));
                self.client.post(realm).form(&fields)
            }
            Some(Login::Password(user, password)) => {
                self.client.get(realm).query(&fields).basic_auth(user, Some(password))
            }
            _ => self.client.get(realm).query(&fields),
        }
    }

    /// Returns it with the time up to which later pulls may use it.
    fn fetch_token(&self, request: RequestBuilder, applicant: &Applicant) -> Result<(String, Instant)> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Reply {
            token: Option<String>,
            access_token: Option<String>,
            expires_in: serde_json::Value,
        }

        let asked = Instant::now();
        let body = self.body(self.accepted(self.wait(request.send())?, Some(applicant))?, MAX_REPLY_BYTES)?;
        let reply: Reply = serde_json::from_slice(&body).unwrap_or_default();
        let seconds = reply.expires_in.as_u64().unwrap_or(DEFAULT_TOKEN_SECONDS).min(MAX_TOKEN_SECONDS);
        let token = reply.token.or(reply.access_token).context("it gave no token")?;
        Ok((token, asked + Duration::from_secs(seconds) * 9 / 10))
    }

    pub(super) fn denied(&self, applicant: &Applicant, complaint: Option<String>) -> anyhow::Error {
        let (host, file) = (&applicant.host, login::file(self.puller.settings.auth_file.as_deref()));
        let (file, said) =
            (file.display(), complaint.map(|said| format!(" (it says: {said})")).unwrap_or_default());
        if let Access::Push { with_the_nodes_logins } = self.puller.access {
            let whose = if with_the_nodes_logins && !applicant.is_given {
                format!("in {file}")
            } else {
                "in the request".into()
            };
            return match applicant.login {
                Some(_) => {
                    anyhow!("the credentials for {host} {whose} may not push there, or have expired{said}")
                }
                None => {
                    anyhow!("the registry asks for a login, and there are no credentials for {host} {whose}")
                }
            };
        }
        match applicant.login {
            Some(_) if applicant.is_given => anyhow!(
                "the registry has no such image, or does not take the request's credentials for {host}, which may have expired{said}"
            ),
            Some(_) => anyhow!(
                "the registry has no such image, or does not take the credentials for {host} in {file}{said}. If they have expired, run `sudo docker login {host}` again, or name a credential helper in that file"
            ),
            None => anyhow!(
                "the registry has no such public image, and {file} has no credentials for {host}; add them with `docker login` or `skopeo login --authfile`"
            ),
        }
    }
}
