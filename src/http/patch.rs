//! Applies a JSON patch (RFC 6902) or a merge patch (RFC 7386), within limits.
//!
//! A small JSON patch can build a value that is too deep to even drop, or too large to hold. So each step is
//! judged before it is applied.

use json_patch::{PatchErrorKind, PatchOperation};
use serde_json::Value;

/// The most steps in a JSON patch.
const MAX_STEPS: usize = 1000;
/// How many levels below the top a patch may put a value. A record's own fields take six.
pub const MAX_DEPTH: usize = 32;
/// The most values that a patch may add, replace or move, counting those inside lists and maps.
const MAX_VALUES: usize = 100_000;

#[derive(Debug, thiserror::Error)]
pub enum PatchError {
    #[error("the body is not a JSON patch: {0}")]
    Malformed(#[from] serde_json::Error),
    /// Each `copy` could double the size of the record.
    #[error("`copy` is not supported")]
    Copy,
    #[error("the patch has more than {MAX_STEPS} steps")]
    TooManySteps,
    #[error("the patch nests a value more than {MAX_DEPTH} levels deep")]
    TooDeep,
    #[error("the patch writes or moves more than {MAX_VALUES} values")]
    TooManyValues,
    #[error("step {number} of the patch failed at `{path}`: {why}")]
    StepFailed {
        number: usize,
        path: String,
        why: PatchErrorKind,
    },
}

/// `document` with `patch` applied. A list is a JSON patch, and anything else a merge patch.
pub fn apply(mut document: Value, patch: Value) -> Result<Value, PatchError> {
    let mut budget = Budget {
        values_left: MAX_VALUES,
    };
    let Some(steps) = patch.as_array() else {
        budget.spend(&patch, 0)?;
        json_patch::merge(&mut document, &patch);
        return Ok(document);
    };
    if steps.len() > MAX_STEPS {
        return Err(PatchError::TooManySteps);
    }
    let steps: Vec<PatchOperation> = serde_json::from_value(patch)?;
    for (index, step) in steps.into_iter().enumerate() {
        let placed = match &step {
            PatchOperation::Add(add) => Some(&add.value),
            PatchOperation::Replace(replace) => Some(&replace.value),
            PatchOperation::Move(moved) => document.pointer(moved.from.as_str()),
            PatchOperation::Copy(_) => return Err(PatchError::Copy),
            PatchOperation::Remove(_) | PatchOperation::Test(_) => None,
        };
        if let Some(value) = placed {
            budget.spend(value, step.path().count())?;
        }
        // "Unsafe" means that a failed step is not undone. The document is dropped then anyway.
        if let Err(error) = json_patch::patch_unsafe(&mut document, &[step]) {
            let path = error.path.to_string();
            return Err(PatchError::StepFailed {
                number: index + 1,
                path,
                why: error.kind,
            });
        }
    }
    Ok(document)
}

struct Budget {
    values_left: usize,
}

impl Budget {
    /// Counts a value that is to lie `depth` levels below the top, and all that is in it.
    fn spend(&mut self, value: &Value, depth: usize) -> Result<(), PatchError> {
        if depth > MAX_DEPTH {
            return Err(PatchError::TooDeep);
        }
        self.values_left = self
            .values_left
            .checked_sub(1)
            .ok_or(PatchError::TooManyValues)?;
        match value {
            Value::Array(items) => items
                .iter()
                .try_for_each(|item| self.spend(item, depth + 1)),
            Value::Object(fields) => fields
                .values()
                .try_for_each(|field| self.spend(field, depth + 1)),
            _ => Ok(()),
        }
    }
}
