//! Whether what is known about a conversation's image and host is recent enough to act on.

use std::sync::Arc;

use berth_specs::{ImageRef, Name, Refusal, Settings, Timestamp};

use super::Planner;
use crate::{Action, Blueprint, Conversation, FRESH, Probe, Seen};

pub(super) enum Facts<'a> {
    /// In order, as of the given time.
    Known(&'a [Arc<Blueprint>], Timestamp),
    Refused(&'a Refusal),
    Unknown,
}

impl<'a> Planner<'a> {
    /// What is known for work that arrived at `since`. A refusal from before then may have been mended.
    pub(super) fn facts(
        &self,
        conversation: &'a Conversation,
        settings: &Settings,
        since: Timestamp,
    ) -> Facts<'a> {
        fn read<T>(
            probe: Option<&Probe<T>>,
            since: Timestamp,
        ) -> Result<(&T, &Seen<T>), Facts<'_>> {
            match probe.and_then(Probe::valid) {
                Some(
                    seen @ Seen {
                        result: Ok(value),
                        answered,
                        ..
                    },
                ) if *answered + FRESH >= since => Ok((value, seen)),
                Some(Seen {
                    result: Err(refusal),
                    asked,
                    ..
                }) if *asked >= since => Err(Facts::Refused(refusal)),
                _ => Err(Facts::Unknown),
            }
        }
        let known =
            read(self.world.images.get(&settings.image), since).and_then(|(image, resolved)| {
                let (blueprints, designed) = read(Some(&conversation.blueprints), since)?;
                // Blueprints do not age during a resolve, or two slow answers would outdate each other for ever.
                let designed = designed.answered + resolved.answered.since(resolved.asked);
                if blueprints.iter().any(|it| it.fingerprint.image != *image) {
                    return Err(Facts::Unknown);
                }
                Ok(Facts::Known(blueprints, resolved.answered.min(designed)))
            });
        known.unwrap_or_else(|other| other)
    }

    pub(super) fn is_fresh(&self, time: Timestamp) -> bool {
        time + FRESH >= self.now
    }

    /// Asks again for the image if that answer is old, and meanwhile for blueprints on the last one.
    pub(super) fn renew(
        &mut self,
        name: &'a Name,
        conversation: &Conversation,
        settings: &'a Settings,
    ) {
        let Some(Seen {
            result: Ok(image),
            answered,
            ..
        }) = self
            .world
            .images
            .get(&settings.image)
            .and_then(Probe::valid)
        else {
            return self.resolve(&settings.image);
        };
        let is_current = self.is_fresh(*answered);
        if !is_current {
            self.resolve(&settings.image);
        }
        let are_recent = conversation
            .blueprints
            .valid()
            .is_some_and(|seen| seen.asked > *answered + FRESH);
        if (is_current || !are_recent)
            && !conversation.blueprints.is_asking()
            && self.designing.insert(name)
        {
            self.act(Action::Design(name.clone(), image.clone()));
        }
    }

    pub(super) fn resolve(&mut self, image: &'a ImageRef) {
        if !self.world.images.get(image).is_some_and(Probe::is_asking)
            && self.resolving.insert(image)
        {
            self.act(Action::Resolve(image.clone()));
        }
    }
}
