set positional-arguments

# Run the whole system locally; `just up --demo` also shows an event arriving
up *args:
    deploy/dev up "$@"

# Run the tests; arguments go to pytest
test *args:
    deploy/dev test "$@"

# Check style, types and import rules
lint:
    deploy/dev lint

# Format the code
fmt:
    deploy/dev fmt
