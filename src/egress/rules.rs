//! Judges a request by `network.rules`. Pure.

use berth_specs::Rule;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;

use super::{dial::Failure, guard::Target};

/// With these, some servers take a request for one of another method or path.
const OVERRIDES: [&str; 5] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// Returns the path and query to send, which is what was judged.
pub(super) fn judge(
    rules: &[Rule],
    target: &Target,
    head: &mut Parts,
    path_and_query: &str,
) -> Result<String, Failure> {
    let (path, query) =
        path_and_query.split_at(path_and_query.find('?').unwrap_or(path_and_query.len()));
    let Some(path) = normalize(path) else {
        return Err(Failure::refused(
            "it has rules, and servers differ on where this path leads",
        ));
    };
    let method = head.method.as_str();
    if !rules
        .iter()
        .any(|rule| target.is_covered_by(&rule.host) && allows(rule, method, &path))
    {
        let path = &path[..path.floor_char_boundary(200)];
        let host = if [80, 443].contains(&target.port) {
            target.host.clone()
        } else {
            format!("\"{target}\"")
        };
        let remedy =
            format!("rules: [{{host: {host}, methods: [{method:.20}], paths: [{path:?}]}}]");
        let reason = format!("none of its network.rules allows {method:.20} {path}");
        return Err(Failure::Refused {
            reason,
            remedy: Some(remedy),
        });
    }
    for name in OVERRIDES {
        head.headers.remove(name);
    }
    Ok(path + query)
}

fn allows(rule: &Rule, method: &str, path: &str) -> bool {
    let has_method = rule
        .methods
        .as_ref()
        .is_none_or(|all| all.iter().any(|it| it.eq_ignore_ascii_case(method)));
    // A server may read `%2F` as a slash, or as part of a name. The path has to be allowed either way.
    let segments: Vec<String> = path.split('/').map(decode).collect();
    let as_names: Vec<String> = segments
        .iter()
        .map(|segment| segment.replace('/', "%2F"))
        .collect();
    let is_allowed = |path: String| {
        rule.paths
            .as_ref()
            .is_none_or(|all| all.iter().any(|it| it.matches(&path)))
    };
    has_method && is_allowed(segments.join("/")) && is_allowed(as_names.join("/"))
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// The path with no empty, `.` or `..` segments. `None` if some servers would find a `..` in what is left.
pub fn normalize(path: &str) -> Option<String> {
    let mut kept = Vec::new();
    let mut ends_in_slash = false;
    for segment in path.strip_prefix('/')?.split('/') {
        let decoded = decode(segment);
        ends_in_slash = ["", ".", ".."].contains(&decoded.as_str());
        if decoded == ".." {
            kept.pop();
        } else if !ends_in_slash {
            if decode(&decoded)
                .split(['/', '\\', ';', '\0'])
                .any(|part| part.trim() == "..")
            {
                return None;
            }
            kept.push(segment);
        }
    }
    if ends_in_slash {
        kept.push("");
    }
    Some(format!("/{}", kept.join("/")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn sent(method: &str, path: &str) -> Option<String> {
        let rules = json!([
            {"host": "api.test", "methods": ["get"], "paths": ["/repos/acme/**", "/users/*"]},
            {"host": "other.test"},
        ]);
        let rules: Vec<Rule> = serde_json::from_value(rules).unwrap();
        let mut head = hyper::Request::builder()
            .method(method)
            .body(())
            .unwrap()
            .into_parts()
            .0;
        judge(
            &rules,
            &Target::new("api.test", 443).unwrap(),
            &mut head,
            path,
        )
        .ok()
    }

    #[test]
    fn what_is_sent_is_what_was_judged() {
        for (path, normal) in [
            ("/repos/acme/a/b?x=/../y", "/repos/acme/a/b?x=/../y"),
            ("/admin/../repos//acme/./a/", "/repos/acme/a/"),
            ("/repos/%61cme/a%2Fb", "/repos/%61cme/a%2Fb"),
            ("/../users/me", "/users/me"),
        ] {
            assert_eq!(sent("GET", path).as_deref(), Some(normal));
        }
    }

    #[test]
    fn no_spelling_leads_out_of_a_rule() {
        assert_eq!(sent("POST", "/repos/acme/a"), None);
        for path in [
            "*",
            "/repos/acme-other/a",
            "/repos/acme/../other",
            "/repos/acme/%2e%2E/other",
            "/repos/acme/..%2fother",
            "/repos/acme/%252e%252e/other",
            "/repos/acme/..;/other",
            "/repos/acme/..%5cother",
            "/repos%2Facme/a",
            "/users/me/keys",
            "/users/me%2Fkeys",
        ] {
            assert_eq!(sent("GET", path), None, "{path}");
        }
    }
}
