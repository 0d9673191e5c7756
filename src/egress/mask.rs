//! Takes the values of Secrets out of an answer that echoes them.

use std::{
    collections::{HashMap, VecDeque},
    io,
    pin::Pin,
};

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use axum::body::Body;
use berth_specs::{Name, json::to_json};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::{
    HeaderMap, Response,
    body::{Body as _, Frame, Incoming},
    header::{self, HeaderValue},
};
use memchr::memmem;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};

use super::dial::Failure;

/// How many of the texts that were sent for one Secret are remembered.
const REMEMBERED: usize = 64;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

type Frames = BoxStream<'static, io::Result<Frame<Bytes>>>;

pub(super) fn url_encoded(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// What has lately been sent for each Secret: values of any sender, rotated ones too, and Basic credentials.
#[derive(Default)]
pub(super) struct Sent(Mutex<HashMap<Name, VecDeque<String>>>);

impl Sent {
    pub fn note(&self, secret: &Name, text: &str) {
        let mut all = self.0.lock();
        let texts = all.entry(secret.clone()).or_default();
        texts.retain(|earlier| earlier != text);
        texts.push_front(text.to_owned());
        texts.truncate(REMEMBERED);
    }

    pub fn of(&self, secret: &Name) -> VecDeque<String> {
        self.0.lock().get(secret).cloned().unwrap_or_default()
    }
}

/// Texts to hide, each with what is shown in its place.
#[derive(Clone, Default)]
pub struct Mask(Vec<(Vec<u8>, String)>);

impl Mask {
    /// Hides `value` as it is, and as a URL or JSON spells it. The first replacement for a text holds.
    pub fn add_value(&mut self, value: &str, shown: &str) {
        let quoted = to_json(&value);
        let in_json = &quoted[1..quoted.len() - 1];
        for form in [
            value,
            &url_encoded(value),
            in_json,
            &in_json.replace('/', "\\/"),
        ] {
            if !form.is_empty() && self.0.iter().all(|(known, _)| known != form.as_bytes()) {
                self.0.push((form.into(), shown.to_owned()));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns what can be passed on. Unless this `is_last`, an end that may be the start of a value stays in `held`.
    pub fn hide(&self, held: &mut Vec<u8>, data: Bytes, is_last: bool) -> Bytes {
        let data = if held.is_empty() {
            data
        } else {
            [&std::mem::take(held), &data[..]].concat().into()
        };
        let undecided = |from: usize| {
            if is_last {
                data.len()
            } else {
                from + self.undecided_from(&data[from..])
            }
        };
        let mut found = Vec::new();
        for (text, shown) in &self.0 {
            found.extend(
                memmem::find_iter(&data, text).map(|start| (start, start + text.len(), shown)),
            );
        }
        // Of two that start together, the longer one holds.
        found.sort_by_key(|&(start, end, _)| (start, std::cmp::Reverse(end)));
        let (mut hidden, mut copied, mut decided) = (Vec::new(), 0, undecided(0));
        for (start, end, shown) in found {
            if start >= copied && start < decided {
                hidden.extend_from_slice(&data[copied..start]);
                hidden.extend_from_slice(shown.as_bytes());
                copied = end;
                if copied > decided {
                    decided = undecided(copied);
                }
            }
        }
        held.extend_from_slice(&data[decided..]);
        if copied == 0 {
            return data.slice(..decided);
        }
        hidden.extend_from_slice(&data[copied..decided]);
        hidden.into()
    }

    /// Where the longest end of `data` starts that more data could make into a value. So a stream of events is
    /// never held up.
    fn undecided_from(&self, data: &[u8]) -> usize {
        let mut earliest = data.len();
        for (text, _) in &self.0 {
            let from = data.len().saturating_sub(text.len() - 1);
            let mut starts = memchr::memchr_iter(text[0], &data[from..]).map(|start| from + start);
            if let Some(start) = starts.find(|start| text.starts_with(&data[*start..])) {
                earliest = earliest.min(start);
            }
        }
        earliest
    }

    pub fn hide_all(&self, data: Bytes) -> Bytes {
        self.hide(&mut Vec::new(), data, true)
    }

    fn hide_in_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let hidden = self.hide_all(Bytes::copy_from_slice(value.as_bytes()));
            *value = HeaderValue::from_maybe_shared(hidden).unwrap_or(HeaderValue::from_static(""));
        }
    }

    pub(super) fn hide_in_head<B>(&self, answer: &mut Response<B>) {
        if !self.is_empty() {
            self.hide_in_headers(answer.headers_mut());
            answer.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        }
    }

    /// The answer comes out with no compression and no length, and still streams.
    pub(super) fn hide_in_answer(
        self,
        mut answer: Response<Incoming>,
    ) -> Result<Response<Body>, Failure> {
        self.hide_in_head(&mut answer);
        if self.is_empty() || answer.body().is_end_stream() {
            return Ok(answer.map(Body::new));
        }
        let (mut head, body) = answer.into_parts();
        let frames = decoded(body, &head.headers)?;
        head.headers.remove(header::CONTENT_ENCODING);
        head.headers.remove(header::CONTENT_LENGTH);
        Ok(Response::from_parts(
            head,
            Body::new(StreamBody::new(self.hide_in_frames(frames))),
        ))
    }

    fn hide_in_frames(self, frames: Frames) -> Frames {
        let mut held = Vec::new();
        let hide = move |frame: Option<io::Result<Frame<Bytes>>>| {
            let (data, is_last, after) = match frame.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => (data, false, None),
                Some(Ok(Err(mut trailers))) => {
                    if let Some(trailers) = trailers.trailers_mut() {
                        self.hide_in_headers(trailers);
                    }
                    (Bytes::new(), true, Some(Ok(trailers)))
                }
                Some(Err(error)) => (Bytes::new(), false, Some(Err(error))),
                None => (Bytes::new(), true, None),
            };
            let data = self.hide(&mut held, data, is_last);
            stream::iter(
                (!data.is_empty())
                    .then(|| Ok(Frame::data(data)))
                    .into_iter()
                    .chain(after),
            )
        };
        frames
            .map(Some)
            .chain(stream::iter([None]))
            .flat_map(hide)
            .boxed()
    }
}

/// A server may compress although it was asked not to. An answer that cannot be read is not passed on.
fn decoded(body: Incoming, headers: &HeaderMap) -> Result<Frames, Failure> {
    let mut codings = Vec::new();
    for list in [header::CONTENT_ENCODING, header::TRANSFER_ENCODING]
        .iter()
        .flat_map(|name| headers.get_all(name))
    {
        let list = String::from_utf8_lossy(list.as_bytes()).to_ascii_lowercase();
        codings.extend(list.split(',').map(|coding| coding.trim().to_owned()));
    }
    codings.retain(|coding| !["", "identity", "chunked"].contains(&coding.as_str()));
    if codings.is_empty() {
        return Ok(StreamExt::boxed(BodyStream::new(
            body.map_err(io::Error::other),
        )));
    }
    let encoded = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let reader: Pin<Box<dyn AsyncRead + Send>> = match codings.join(",").as_str() {
        "gzip" | "x-gzip" => {
            let mut decoder = GzipDecoder::new(encoded);
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
        "deflate" => Box::pin(ZlibDecoder::new(encoded)),
        "br" => Box::pin(BrotliDecoder::new(encoded)),
        "zstd" => {
            let mut decoder = ZstdDecoder::new(encoded);
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
        _ => {
            return Err(io::Error::other(
                "its answer has an encoding in which Berth cannot look for secrets",
            )
            .into());
        }
    };
    Ok(ReaderStream::with_capacity(reader, 64 << 10)
        .map_ok(Frame::data)
        .boxed())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_pieces(mask: &Mask, text: &[u8], rng: &mut fastrand::Rng) -> Vec<u8> {
        let (mut held, mut passed, mut rest) = (Vec::new(), Vec::new(), text);
        while !rest.is_empty() {
            let piece = rest.split_off(..rng.usize(1..=rest.len().min(9))).unwrap();
            passed.extend(mask.hide(&mut held, Bytes::copy_from_slice(piece), false));
        }
        passed.extend(mask.hide(&mut held, Bytes::new(), true));
        passed
    }

    #[test]
    fn no_split_lets_a_value_through() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut word = |length| -> String {
                (0..rng.usize(length))
                    .map(|_| rng.char('a'..='b'))
                    .collect()
            };
            let (value, text) = (word(4..7), word(0..40));
            let mut mask = Mask::default();
            mask.add_value(&value, "X");
            assert_eq!(
                in_pieces(&mask, text.as_bytes(), &mut rng),
                text.replace(&value, "X").as_bytes(),
                "{value} in {text}"
            );
        }
    }

    #[test]
    fn the_longer_of_two_values_and_each_spelling_is_hidden() {
        let mut mask = Mask::default();
        mask.add_value("a/b+c", "X");
        mask.add_value("a/b+c-long", "Y");
        let hidden = in_pieces(
            &mask,
            br"a/b+c a%2Fb%2Bc a\/b+c a/b+c-long a/b",
            &mut fastrand::Rng::with_seed(1),
        );
        assert_eq!(hidden, b"X X X Y a/b");
    }

    #[test]
    fn a_whole_event_is_not_held_back() {
        let mut mask = Mask::default();
        mask.add_value("sk-12345", "X");
        assert_eq!(
            mask.hide(&mut Vec::new(), "data: asks\n\n".into(), false),
            "data: asks\n\n"
        );
    }
}
