//! Who is calling, and what a connector may see and write.

use std::sync::Arc;
use std::time::Duration;

use axum::{extract::FromRequestParts, http::request::Parts};
use berth_specs::Timestamp;
use berth_specs::{
    Catalog, ConversationSpec, Kind, Name, Principal, Record, Sender, Settings, Spec, State,
};
use tokio::sync::watch;

use super::{Api, Result, error::ApiError};
use crate::state::{Body, Manager, Object, Resource};

#[derive(Clone)]
pub struct Caller {
    pub principal: Principal,
    /// Closes when the caller's token is revoked. The Unix socket needs no token.
    pub token: Option<watch::Receiver<()>>,
    pub expires_at: Option<Timestamp>,
}

impl<S: Send + Sync> FromRequestParts<S> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parts.extensions.get().cloned().ok_or_else(|| {
            ApiError::new(
                401,
                "Unauthorized",
                "send a token as `Authorization: Bearer TOKEN`; one that has expired or is revoked does not count",
            )
        })
    }
}

impl Caller {
    pub fn is_operator(&self) -> bool {
        self.principal == Principal::Operator
    }

    pub fn must_be_operator(&self, what: &str) -> Result<()> {
        if self.is_operator() {
            Ok(())
        } else {
            Err(ApiError::forbidden(format!("only the operator may {what}")))
        }
    }

    pub fn manager(&self) -> Manager {
        match &self.principal {
            Principal::Operator => Manager::Cli,
            Principal::Connector(name) => Manager::Connector(name.clone()),
        }
    }

    /// Ends when its token is revoked, or expires.
    pub fn revoked(&self) -> impl Future<Output = ()> + use<> {
        let token = self.token.clone();
        let left = self
            .expires_at
            .map_or(Duration::MAX, |time| time.since(Timestamp::now()));
        async move {
            match token {
                Some(mut token) => {
                    drop(tokio::time::timeout(left, token.wait_for(|()| false)).await)
                }
                None => std::future::pending().await,
            }
        }
    }

    /// Whether the platform is in the caller's scope as it now stands.
    pub fn covers(&self, catalog: &Catalog, platform: &str) -> bool {
        match &self.principal {
            Principal::Operator => true,
            Principal::Connector(name) => catalog
                .connector(name)
                .is_some_and(|spec| spec.platforms.iter().any(|it| &**it == platform)),
        }
    }

    pub fn sees(&self, catalog: &Catalog, object: &Object) -> bool {
        self.is_operator()
            || object
                .body
                .platform()
                .is_some_and(|platform| self.covers(catalog, platform))
    }

    /// What is out of scope does not exist, as far as the caller can tell.
    pub fn find(&self, api: &Api, resource: Resource, name: &Name) -> Result<Arc<Object>> {
        let object = api
            .store
            .view
            .get(resource, name)
            .filter(|object| self.sees(&api.store.catalog(), object));
        object.ok_or_else(|| ApiError::not_found(resource, name))
    }

    /// Finds a run or a lease that the caller may control: its own, or for the operator any.
    pub fn find_own(&self, api: &Api, resource: Resource, name: &Name) -> Result<Arc<Object>> {
        let object = self.find(api, resource, name)?;
        let owner = match &object.body {
            Body::Run(run) => &run.spec.owner,
            Body::Lease(lease) => &lease.status.owner,
            _ => &Principal::Operator,
        };
        match self.is_operator() || *owner == self.principal {
            true => Ok(object),
            false => Err(ApiError::forbidden(format!(
                "{}/{name} belongs to {owner}",
                resource.singular()
            ))),
        }
    }

    /// The conversation in which the caller wants work done for `sender`.
    pub fn workplace(&self, api: &Api, name: &Name, sender: Option<&Sender>) -> Result<Settings> {
        let catalog = api.store.catalog();
        let settings = catalog
            .settings(name)
            .filter(|settings| self.covers(&catalog, &settings.identity.platform));
        let settings = settings
            .ok_or_else(|| ApiError::not_found(Resource::Records(Kind::Conversation), name))?;
        match sender.filter(|sender| !self.covers(&catalog, sender.platform())) {
            Some(sender) => Err(ApiError::forbidden(format!(
                "{} may not name {sender}, who is of another platform",
                self.principal
            ))),
            None => Ok(settings),
        }
    }

    /// Holds a record to what the caller may set, and gives a connector's conversation its default Profile.
    pub fn vet(&self, catalog: &Catalog, record: &mut Record) -> Result<()> {
        let Principal::Connector(name) = &self.principal else {
            return Ok(());
        };
        let refuse = |what: String| {
            Err(ApiError::forbidden(format!(
                "connector/{name} may not {what}"
            )))
        };
        let (Some(connector), Spec::Conversation(spec)) =
            (catalog.connector(name), &mut record.spec)
        else {
            return refuse("write anything but conversations".into());
        };
        let profiles = connector.profiles.as_deref().unwrap_or_default();
        spec.profile = spec.profile.take().or_else(|| profiles.first().cloned());
        // Every field is named, so that a new one cannot be added without being judged here.
        let ConversationSpec {
            platform,
            id: _,
            profile,
            state,
            idle_timeout: _,
            env: _,
            admin,
            workspace,
            image,
            limits,
            mounts,
            network,
            secrets,
            snapshots,
        } = spec;
        let widening = [
            ("admin", admin.is_some_and(|admin| admin.0)),
            ("workspace", workspace.is_some()),
            ("image", image.is_some()),
            ("limits", limits.is_some()),
            ("mounts", mounts.is_some()),
            ("network", network.is_some()),
            ("secrets", secrets.is_some()),
            ("snapshots", snapshots.is_some()),
            ("state: Running", *state == Some(State::Running)),
        ];
        if !connector.platforms.contains(platform) {
            refuse(format!("use the platform {platform}"))
        } else if let Some(profile) = profile
            .as_ref()
            .filter(|profile| !profiles.contains(profile))
        {
            refuse(format!("name the profile {profile}"))
        } else if let Some((field, _)) = widening.iter().find(|(_, is_set)| *is_set) {
            refuse(format!(
                "set {field}; only an operator sets what widens access"
            ))
        } else {
            Ok(())
        }
    }
}
