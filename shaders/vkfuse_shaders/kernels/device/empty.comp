// Nothing: what kp builds its own pipelines from, before each is replaced.
void main() {}
