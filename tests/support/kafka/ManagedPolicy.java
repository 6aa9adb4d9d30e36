import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses what a managed service might, for topics whose prefix asks for it. */
public class ManagedPolicy implements CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        for (String name : request.configs().keySet()) {
            boolean isFixed = name.equals("min.cleanable.dirty.ratio") || name.equals("retention.bytes");
            if (request.topic().startsWith("managed") && isFixed
                    || request.topic().startsWith("uncompacted") && name.equals("cleanup.policy")) {
                throw new PolicyViolationException("Config property '" + name + "' is not allowed");
            }
        }
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
