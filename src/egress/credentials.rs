//! Swaps the placeholders in a request's headers and query for their values. A body is never changed, since
//! placeholders end up in chat history.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_specs::{Name, SecretSpec, Sender};
use hyper::{
    HeaderMap,
    header::{self, HeaderValue},
};

use super::{
    container::{Container, Policy},
    dial::Failure,
    guard::Target,
    mask::{Mask, url_encoded},
    request::Scheme,
};
use crate::secrets::{PLACEHOLDER_LENGTH, PLACEHOLDER_PREFIX};

/// What an answer shows in place of a value that its request did not send.
const HIDDEN: &str = "berth_hidden_value";

/// What one request was given.
#[derive(Default)]
pub struct Credentials {
    pub mask: Mask,
    /// Each placeholder that was swapped, and what it stood for.
    redeemed: Vec<(String, (Name, Option<Sender>))>,
}

struct Swapper<'a> {
    container: &'a Container,
    /// The Secrets that may go to this target, by this scheme.
    allowed: Vec<&'a (Name, SecretSpec)>,
    given: Credentials,
}

impl Credentials {
    /// A placeholder that does not count here stays as it is, and so is worth nothing.
    pub async fn insert(
        container: &Container,
        policy: &Policy,
        scheme: Scheme,
        target: &Target,
        headers: &mut HeaderMap,
        path: &mut String,
    ) -> Result<Self, Failure> {
        let secrets = policy.secrets_for(target);
        if secrets.is_empty() {
            return Ok(Self::default());
        }
        let mut allowed = secrets.clone();
        if scheme == Scheme::Http {
            let names_it = |spec: &SecretSpec| {
                spec.hosts
                    .iter()
                    .any(|it| it.port().is_some() && target.is_covered_by(it))
            };
            allowed.retain(|(_, spec)| target.is_private_in(&policy.network) && names_it(spec));
        }
        let mut swapper = Swapper {
            container,
            allowed,
            given: Self::default(),
        };
        for value in headers.values_mut() {
            swapper.swap_in_header(value).await?;
        }
        if let Some((start, query)) = path.split_once('?')
            && let Some((query, _)) = swapper.swap(query, url_encoded).await?
        {
            *path = format!("{start}?{query}");
        }

        // A server may also show a value that an earlier request gave it.
        let (shared, mut given) = (&container.shared, swapper.given);
        for (name, spec) in secrets {
            if !given.redeemed.iter().any(|(_, (used, _))| used == name)
                && spec.command().is_none()
                && let Ok(value) = shared.secrets.value(name, spec, None).await
            {
                given.mask.add_value(&value, HIDDEN);
            }
            for text in shared.sent.of(name) {
                given.mask.add_value(&text, HIDDEN);
            }
        }
        // The mask has to read the answer, and any frames that follow it.
        headers.insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        headers.remove("grpc-accept-encoding");
        Ok(given)
    }

    /// Whether each placeholder would still be swapped, and for the same sender.
    pub fn still_count(&self, container: &Container, policy: &Policy, target: &Target) -> bool {
        let (registry, secrets) = (
            &container.shared.secrets.placeholders,
            policy.secrets_for(target),
        );
        self.redeemed.iter().all(|(placeholder, then)| {
            registry.redeem(placeholder, &container.name).as_ref() == Some(then)
                && secrets.iter().any(|(name, _)| *name == then.0)
        })
    }
}

impl Swapper<'_> {
    async fn swap_in_header(&mut self, header: &mut HeaderValue) -> Result<(), Failure> {
        let Ok(text) = str::from_utf8(header.as_bytes()) else {
            return Ok(());
        };
        let swapped = match basic_credentials(text) {
            Some((encoded, decoded)) => self.swap_in_basic(encoded, &decoded).await?,
            None => self.swap(text, str::to_owned).await?.map(|(text, _)| text),
        };
        if let Some(swapped) = swapped {
            *header = HeaderValue::try_from(swapped).map_err(Failure::unreachable)?;
            // HTTP/2 then keeps it out of its compression tables.
            header.set_sensitive(true);
        }
        Ok(())
    }

    async fn swap_in_basic(
        &mut self,
        encoded: &str,
        decoded: &str,
    ) -> Result<Option<String>, Failure> {
        let Some((swapped, secret)) = self.swap(decoded, str::to_owned).await? else {
            return Ok(None);
        };
        let swapped = BASE64_STANDARD.encode(swapped);
        self.given.mask.add_value(&swapped, encoded);
        self.container.shared.sent.note(&secret, &swapped);
        Ok(Some(format!("Basic {swapped}")))
    }

    /// `None` if `text` has no placeholder that counts. Otherwise the new text, and one of the Secrets in it.
    async fn swap(
        &mut self,
        text: &str,
        encode: fn(&str) -> String,
    ) -> Result<Option<(String, Name)>, Failure> {
        let shared = &self.container.shared;
        let (mut swapped, mut copied, mut last) = (String::new(), 0, None);
        for (start, _) in text.match_indices(PLACEHOLDER_PREFIX) {
            let placeholder = text
                .get(start..start + PLACEHOLDER_LENGTH)
                .unwrap_or_default();
            let Some((name, sender)) = shared
                .secrets
                .placeholders
                .redeem(placeholder, &self.container.name)
            else {
                continue;
            };
            let Some((_, spec)) = self.allowed.iter().find(|(allowed, _)| *allowed == name) else {
                continue;
            };
            let value = shared
                .secrets
                .value(&name, spec, sender.as_ref())
                .await
                .map_err(Failure::refused)?;
            swapped.extend([&text[copied..start], &encode(&value)]);
            copied = start + PLACEHOLDER_LENGTH;
            if swapped.len() > MOST_SWAPPED {
                return Err(Failure::refused("the request holds too many placeholders"));
            }
            self.given.mask.add_value(&value, placeholder);
            shared.sent.note(&name, &value);
            self.given
                .redeemed
                .push((placeholder.to_owned(), (name.clone(), sender)));
            last = Some(name);
        }
        Ok(last.map(|name| (swapped + &text[copied..], name)))
    }
}

/// The longest that a header or a query may become.
const MOST_SWAPPED: usize = 64 << 10;

/// The credentials in `Basic ...`, as they are written and decoded.
fn basic_credentials(header: &str) -> Option<(&str, String)> {
    let (scheme, encoded) = header.split_once(' ')?;
    let encoded = scheme
        .eq_ignore_ascii_case("basic")
        .then_some(encoded.trim())?;
    Some((
        encoded,
        String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?,
    ))
}
