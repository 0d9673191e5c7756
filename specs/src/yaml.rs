//! A YAML or JSON document as a tree that keeps each node's place and each scalar's spelling.

use std::{
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
};

use granit_parser::{Event, Marker, Parser, ScalarStyle, StrInput};
use serde_json::{Number, Value};

use crate::{counted, record::holds_variables};

/// How deep maps and lists may nest. A record needs six levels.
const MAX_DEPTH: usize = 32;
/// How many bytes one document may come to with its aliases expanded, at 16 for each node.
const MAX_EXPANDED: usize = 4 << 20;

/// How many keys, values and brackets one file may hold, aliases expanded. That bounds what reading it takes.
pub(crate) const MAX_PARTS: usize = 2_000_000;

/// A line and a column in a document, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub line: usize,
    pub column: usize,
}

impl From<&Marker> for Place {
    fn from(marker: &Marker) -> Self {
        Self {
            line: marker.line(),
            column: marker.col() + 1,
        }
    }
}

pub(crate) type Error = (Place, String);

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub place: Place,
    body: Body,
}

#[derive(Clone, Debug)]
enum Body {
    /// An unquoted scalar, whose spelling gives its type.
    Plain(String),
    Quoted(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
struct Entry {
    key: String,
    place: Place,
    value: Node,
}

impl Node {
    /// The place of the field at `path`, or of as much of the path as there is.
    pub fn find(&self, path: &[String]) -> Place {
        let (mut node, mut place) = (self, self.place);
        for step in path {
            let next = match &node.body {
                Body::Map(entries) => entries
                    .iter()
                    .find(|entry| entry.key == *step)
                    .map(|e| (&e.value, e.place)),
                Body::List(items) => step
                    .parse()
                    .ok()
                    .and_then(|i: usize| items.get(i))
                    .map(|n| (n, n.place)),
                _ => None,
            };
            let Some(next) = next else { break };
            (node, place) = next;
        }
        place
    }

    /// The tree as JSON. A scalar becomes a number or a boolean only if that prints as it was typed.
    pub fn to_value(&self) -> Value {
        match &self.body {
            Body::Plain(text) if is_null(text) => Value::Null,
            Body::Plain(text) if text == "true" || text == "false" => Value::Bool(text == "true"),
            Body::Plain(text) => match text.parse::<i64>() {
                Ok(number) if number.to_string() == *text => Value::Number(Number::from(number)),
                _ => Value::String(text.clone()),
            },
            Body::Quoted(text) => Value::String(text.clone()),
            Body::List(items) => items.iter().map(Self::to_value).collect(),
            Body::Map(entries) => entries
                .iter()
                .map(|entry| (entry.key.clone(), entry.value.to_value()))
                .collect(),
        }
    }

    /// The records in a document: itself, the `items` of a list as `get` prints one, or none if it is blank.
    pub fn into_records(self) -> Vec<Self> {
        match self.body {
            Body::Plain(text) if is_null(&text) => Vec::new(),
            Body::Map(entries) if is_list(&entries) => {
                let lists = entries
                    .into_iter()
                    .filter(Entry::is_items)
                    .map(|entry| entry.value.body);
                lists
                    .flat_map(|list| {
                        if let Body::List(items) = list {
                            items
                        } else {
                            Vec::new()
                        }
                    })
                    .collect()
            }
            _ => vec![self],
        }
    }

    /// The node's expanded size and its depth.
    fn measure(&self) -> (usize, usize) {
        let sum = |(size, depth): (usize, usize), (more, deeper): (usize, usize)| {
            (size + more, depth.max(deeper + 1))
        };
        match &self.body {
            Body::Plain(text) | Body::Quoted(text) => (16 + text.len(), 0),
            Body::List(items) => items.iter().map(Self::measure).fold((16, 1), sum),
            Body::Map(entries) => {
                let keys = entries
                    .iter()
                    .map(|entry| 16 + entry.key.len())
                    .sum::<usize>();
                entries
                    .iter()
                    .map(|entry| entry.value.measure())
                    .fold((16 + keys, 1), sum)
            }
        }
    }
}

impl Entry {
    fn is_items(&self) -> bool {
        self.key == "items" && matches!(self.value.body, Body::List(_))
    }
}

/// A record with a stray `items` is no list: reading it as one would drop the record without a word.
fn is_list(entries: &[Entry]) -> bool {
    entries.iter().any(Entry::is_items) && entries.iter().all(|entry| entry.key != "spec")
}

fn too_deep(place: Place) -> Error {
    (place, format!("nested more than {MAX_DEPTH} levels deep"))
}

fn is_null(text: &str) -> bool {
    matches!(text, "" | "~" | "null" | "Null" | "NULL")
}

/// Parses the documents in `text`, applying aliases and merge keys. `parts` counts towards [`MAX_PARTS`].
pub(crate) fn parse<'a>(text: &'a str, parts: &'a mut usize) -> Result<Vec<Node>, Error> {
    let mut reader = Reader {
        text,
        rest: text,
        events: Parser::new_from_str(text),
        anchors: HashMap::new(),
        unused_anchors: HashMap::new(),
        copied: 0,
        parts,
    };
    let mut documents = Vec::new();
    loop {
        match reader.next()? {
            (Event::StreamEnd { .. }, _) => break,
            (
                Event::StreamStart { .. } | Event::DocumentStart { .. } | Event::DocumentEnd { .. },
                _,
            ) => {}
            (event, place) => documents.push(reader.node(event, place, 0, false)?),
        }
    }
    match reader.unused_anchors.into_iter().min_by_key(|(id, _)| *id) {
        Some((_, place)) => Err((
            place,
            "YAML takes a leading `&` for an anchor; quote the value".into(),
        )),
        None => Ok(documents),
    }
}

struct Reader<'a> {
    text: &'a str,
    /// The text that follows the latest event.
    rest: &'a str,
    events: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    /// Anchors on variables. One that nothing refers to was meant as part of the value.
    unused_anchors: HashMap<usize, Place>,
    copied: usize,
    parts: &'a mut usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Place), Error> {
        match self.events.next_event() {
            Some(Ok((event, span))) => {
                self.rest = span
                    .end
                    .byte_offset()
                    .and_then(|end| self.text.get(end..))
                    .unwrap_or_default();
                let place = Place::from(&span.start);
                self.count(1, place).map(|()| (event, place))
            }
            Some(Err(error)) => Err(self.explain(Place::from(error.marker()), error.info())),
            None => Err((
                Place { line: 1, column: 1 },
                "the document ends early".into(),
            )),
        }
    }

    /// Names the usual causes of a syntax error. The parser often notices one a line early or late.
    fn explain(&self, place: Place, info: String) -> Error {
        let find = |lines: RangeInclusive<usize>, matches: fn(&str) -> bool| {
            let mut numbered = self.text.lines().zip(1..);
            let (_, line) = numbered.find(|(text, line)| lines.contains(line) && matches(text))?;
            Some(Place { line, column: 1 })
        };
        let has_tab = |line: &str| line.trim_start_matches(' ').starts_with('\t');
        let has_hard_space = |line: &str| {
            line.contains(":\u{a0}") || line.trim_start_matches(' ').starts_with('\u{a0}')
        };

        if let Some(place) = find(1..=usize::MAX, |line| line.starts_with("<<<<<<< ")) {
            (place, "the file holds an unresolved merge conflict".into())
        } else if let Some(place) =
            find(place.line..=usize::MAX, has_tab).filter(|_| info.contains("tab"))
        {
            (
                place,
                "this line is indented with a tab; YAML indents with spaces".into(),
            )
        } else if let Some(place) = find(place.line.saturating_sub(1)..=place.line, has_hard_space)
        {
            (
                place,
                "this line holds a no-break space; type a plain space instead".into(),
            )
        } else if info.contains("recursion limit") {
            too_deep(place)
        } else if info.contains("anchor") || info.contains("alias") {
            (
                place,
                format!("{info}; quote a value that starts with `*` or `&`"),
            )
        } else {
            (
                place,
                format!("{info}; check the indentation, and quote values that hold punctuation"),
            )
        }
    }

    fn node(
        &mut self,
        event: Event<'a>,
        place: Place,
        depth: usize,
        variables: bool,
    ) -> Result<Node, Error> {
        if depth > MAX_DEPTH {
            return Err(too_deep(place));
        }
        if let Some(tag) = event
            .tag()
            .filter(|tag| !matches!(tag.core_suffix(), Some("str" | "map" | "seq")))
        {
            return Err((
                place,
                format!("YAML takes `{}` for a tag; quote the value", tag.original()),
            ));
        }
        let anchor = event.anchor_id();
        let body = match event {
            Event::Scalar {
                value,
                style: ScalarStyle::Plain { .. },
                tag: None,
                ..
            } => Body::Plain(value.into_owned()),
            Event::Scalar { value, .. } => Body::Quoted(value.into_owned()),
            Event::SequenceStart { .. } => Body::List(self.list(depth)?),
            Event::MappingStart { .. } => Body::Map(self.map(depth, variables)?),
            Event::Alias { anchor_id, .. } => {
                self.unused_anchors.remove(&anchor_id);
                let node = self
                    .anchors
                    .get(&anchor_id)
                    .ok_or((place, "an alias cannot contain itself".into()))?;
                let (size, levels) = node.measure();
                let body = node.body.clone();
                self.copy(size, place)?;
                if depth + levels > MAX_DEPTH {
                    return Err(too_deep(place));
                }
                body
            }
            _ => return Err((place, "expected a value".into())),
        };
        let node = Node { place, body };
        if let Some(anchor) = anchor {
            self.copy(node.measure().0, place)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn copy(&mut self, size: usize, place: Place) -> Result<(), Error> {
        self.copied += size;
        match self.copied > MAX_EXPANDED {
            true => Err((
                place,
                format!(
                    "anchors and aliases expand to more than {} MiB",
                    MAX_EXPANDED >> 20
                ),
            )),
            false => self.count(size / 16, place),
        }
    }

    fn count(&mut self, parts: usize, place: Place) -> Result<(), Error> {
        *self.parts += parts;
        match *self.parts > MAX_PARTS {
            true => Err((
                place,
                format!("more than {MAX_PARTS} keys and values in one file; split it"),
            )),
            false => Ok(()),
        }
    }

    fn list(&mut self, depth: usize) -> Result<Vec<Node>, Error> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. }, _) => return Ok(items),
                (event, place) => items.push(self.node(event, place, depth + 1, false)?),
            }
        }
    }

    fn map(&mut self, depth: usize, variables: bool) -> Result<Vec<Entry>, Error> {
        let (mut entries, mut merged) = (Vec::<Entry>::new(), Vec::new());
        let mut lines = HashMap::new();
        loop {
            let (key, place, plain) = match self.next()? {
                (Event::MappingEnd { .. }, _) => break,
                (Event::Scalar { value, style, .. }, at) => (
                    value.into_owned(),
                    at,
                    matches!(style, ScalarStyle::Plain { .. }),
                ),
                (_, place) => {
                    return Err((
                        place,
                        "a key must be text; quote a value that starts with `{`".into(),
                    ));
                }
            };
            if let Some(first) = lines.insert(key.clone(), place.line) {
                let other = match place.line - first {
                    0 => "on this line".into(),
                    distance => format!("here and {} above", counted(distance, "line")),
                };
                return Err((place, format!("`{key}` is given twice, {other}")));
            }
            let after_key = self.rest;
            let (event, at) = self.next()?;
            if let Some(anchor) = event
                .anchor_id()
                .filter(|_| variables && event.scalar().is_some())
            {
                self.unused_anchors.insert(anchor, place);
            }
            let merges = plain && key == "<<";
            let value = self.node(
                event,
                at,
                depth + 1,
                holds_variables(&key) || (merges && variables),
            )?;
            if merges {
                merged = mergeable(value)?;
                continue;
            }
            // JSON has no other way to write a blank.
            let is_json_blank =
                !plain && matches!(&value.body, Body::Plain(text) if text == "null");
            if variables && !is_json_blank {
                check_variable(&key, after_key, &value.body).map_err(|why| (place, why))?;
            }
            entries.push(Entry { key, place, value });
        }
        let mut taken: HashSet<String> = lines.into_keys().collect();
        entries.extend(
            merged
                .into_iter()
                .filter(|entry| taken.insert(entry.key.clone())),
        );
        Ok(entries)
    }
}

/// Refuses a variable that YAML would not deliver as it was typed.
fn check_variable(name: &str, after_key: &str, value: &Body) -> Result<(), String> {
    const BLANKS: [char; 2] = [' ', '\t'];
    let Some(typed) = after_key.trim_start().strip_prefix(':') else {
        return Err(format!(
            "`{name}` has no value: write `NAME: VALUE`, and quote a value that holds a comma"
        ));
    };
    let typed = typed.trim_start_matches(BLANKS);
    let misread = |what: &str, meaning: &str| {
        Err(format!(
            "YAML takes `{what}` for {meaning}; quote the value of `{name}`"
        ))
    };
    match value {
        Body::Plain(text) if is_null(text) && typed.starts_with(text) => misread(text, "no value"),
        Body::Plain(text) => {
            // `# note` is a comment to anyone, but `#fff` or `#general` may well be part of the value.
            let after = typed
                .strip_prefix(text)
                .unwrap_or(typed)
                .trim_start_matches(BLANKS);
            if after.starts_with('#') && !after.starts_with("# ") {
                misread("#", "a comment")
            } else {
                Ok(())
            }
        }
        Body::Quoted(text) if text.is_empty() && typed.starts_with(['|', '>']) => {
            misread(&typed[..1], "the start of a block")
        }
        _ => Ok(()),
    }
}

/// The entries that a merge key brings, earlier maps first.
fn mergeable(value: Node) -> Result<Vec<Entry>, Error> {
    match value.body {
        Body::Map(entries) => Ok(entries),
        Body::List(maps) => Ok(maps
            .into_iter()
            .map(mergeable)
            .collect::<Result<Vec<_>, _>>()?
            .concat()),
        _ => Err((value.place, "`<<` merges a map, or a list of maps".into())),
    }
}
