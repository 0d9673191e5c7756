//! The README's commands, as they are written there.

use crate::support::*;

#[test]
fn the_readmes_commands_lead_to_a_turn() {
    let page = fs::read_to_string(repository().join("README.md")).unwrap();
    let (_, walk) = page.split_once("## Use it").unwrap();
    let blocks: Vec<&str> = walk
        .split("```")
        .skip(1)
        .step_by(2)
        .map(|it| it.split_once('\n').unwrap().1)
        .collect();
    let (set_up, serve) = blocks[0].trim().rsplit_once("\nberth serve ").unwrap();

    // The runtime image has a test of its own. This one stands in for it, on an engine that no other test shares.
    let engine = Engine::start(Kind::Docker);
    let mut berth = Berth::new(&engine).with(serve);
    fs::create_dir_all(berth.path("specs/image")).unwrap();
    fs::write(
        berth.path("specs/image/Containerfile"),
        format!("FROM {BUSYBOX}\nRUN printf '#!/bin/sh\\necho $ANTHROPIC_API_KEY' >/bin/claude && chmod +x /bin/claude\n"),
    )
    .unwrap();
    let image = record(
        "Image",
        "runtime",
        json!({"reference": "berth/runtime", "build": {"context": "./image"}}),
    );
    fs::write(berth.path("specs/image.json"), image.to_string()).unwrap();
    let shell = |berth: &Berth, lines: &str| {
        let script = format!(
            "berth() {{ {} \"$@\" <<<what-is-typed; }}\n{lines}",
            engine.binary().display()
        );
        berth.command("bash").args(["-euc", &script]).ok()
    };
    shell(&berth, set_up);
    berth.serve();
    assert_contains!(
        shell(&berth, blocks[1]),
        "berth_placeholder_",
        "\nhello\n",
        "general",
        "http://127.0.0.1:"
    );

    fs::write(berth.path("specs/eng.yaml"), blocks[2]).unwrap();
    eventually("it exists", || {
        berth.cli("get conversations").ok().contains("eng-backend")
    });
    assert_eq!(berth.sh("eng-backend", "hostname").ok(), "eng-backend");
}
