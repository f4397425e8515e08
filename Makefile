HOST := $(shell rustc -vV | sed -n 's/^host: //p')
# Naming the target keeps crt-static away from build scripts and macros, which cannot link that way.
CARGO := CARGO_BUILD_TARGET=$(HOST) RUSTFLAGS='-C target-feature=+crt-static' cargo

.PHONY: binary

binary:
	$(CARGO) build --locked --workspace
	install -D target/$(HOST)/debug/nodegraft target/lab/nodegraft
